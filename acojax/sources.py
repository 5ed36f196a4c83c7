"""The digest of acojax's source code, which is part of the key of every cached executable."""

import os
from functools import cache

_ROOT = os.path.dirname(__file__)


def _list_source_files() -> list[tuple[str, int, int, int]]:
    """Return the path, the size and the two times of change of each source file."""
    paths = [
        os.path.join(directory, name)
        for directory, _, names in os.walk(_ROOT)
        for name in names
        if name.endswith(".py") and name[0] != "."  # An editor's lock file may be a broken link.
    ]
    statuses = sorted(zip(paths, map(os.stat, paths), strict=True))
    return [(path, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for path, x in statuses]


_FILES_AT_IMPORT = _list_source_files()


def get_source_digest() -> str | None:
    """Return the digest, or None if the running code may differ from the files.

    That is so after an edit since `import acojax`, and in an archive or a frozen application.
    """
    try:
        digest = _compute_digest()
        return digest if _FILES_AT_IMPORT and _list_source_files() == _FILES_AT_IMPORT else None
    except OSError:
        return None


@cache
def _compute_digest() -> str:
    import hashlib  # `import acojax` loads this module, and has to be fast.

    digest = hashlib.sha256()
    for path, size, *_ in _FILES_AT_IMPORT:
        with open(path, "rb") as file:
            digest.update(f"{path.removeprefix(_ROOT)} {size}".encode() + file.read())
    return digest.hexdigest()
