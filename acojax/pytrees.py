"""Frozen dataclass pytrees. Numbers are leaves, so a new value never recompiles."""

import dataclasses
from typing import Any, NamedTuple, dataclass_transform

import jax
import numpy as np

from acojax.backend.compat import is_tracing
from acojax.padding import PaddedSize

REGISTERED_CLASSES: set[type] = set()


def static(**options: Any) -> Any:
    """Declare a field of a `pytree` as static: part of the compiled program instead of a leaf.

    Use it for a size or a function. Its value must be hashable, and a new value recompiles.

    Args:
        **options: Those of `dataclasses.field`, such as `default`.
    """
    return dataclasses.field(metadata={"static": True}, **options)


def label() -> Any:
    """Mark a string field of a `pytree` that never recompiles. In `jit` it is the class's name."""
    return dataclasses.field(metadata={"host_only": True, "label": True})


def host_only() -> Any:
    """Mark a field of a `pytree` that holds a `HostData` or None, which compiled code never sees.

    It survives `dataclasses.replace`, `jax.tree.map` and `jax.device_put`, but is None inside
    `jit` and in its results, since a cached program would return that of its first call.
    """
    return dataclasses.field(default=None, kw_only=True, repr=False, metadata={"host_only": True})


@dataclasses.dataclass(frozen=True, eq=False)
class HostData:
    """A `value` for the host, and the `leaves` of the pytree that it corresponds to."""

    value: Any
    leaves: list[Any]

    def matches_leaves(self, leaves: list[Any]) -> bool:
        """Return whether `leaves` are copies of the original ones, and not another instance's."""
        return len(leaves) == len(self.leaves) and all(map(_is_copy, leaves, self.leaves))


class _AuxiliaryData(tuple[Any, ...]):
    """The static fields' values. Equality ignores `host_values`, so they never recompile."""

    host_values: dict[str, Any]


class Capacity(NamedTuple):
    """The static part of a `PaddedSize`, whose true size follows the other children."""

    value: int


@dataclass_transform(frozen_default=True, field_specifiers=(static, label, dataclasses.field))
def pytree[Class: type](cls: Class) -> Class:
    """Decorate a class to make it a frozen dataclass that is registered as a JAX pytree.

    Its annotated fields are traced leaves, so they can be batched with `jax.vmap` and changed
    without recompiling, unless they are declared with `static`. Subclasses of `Algorithm`,
    `Problem` and the parts of a colony need this decorator.
    """
    register_pytree(dataclasses.dataclass(frozen=True, eq=False)(cls))
    return cls


def register_pytree(cls: type) -> None:
    """Register the dataclass `cls` with JAX, unless it is registered already."""
    if cls in REGISTERED_CLASSES:
        return
    REGISTERED_CLASSES.add(cls)
    fields = dataclasses.fields(cls)
    static_names = [field.name for field in fields if field.metadata.get("static")]
    host_names = [field.name for field in fields if field.metadata.get("host_only")]
    child_names = [field.name for field in fields if field.name not in static_names + host_names]
    traced_labels = {field.name: cls.__name__ for field in fields if field.metadata.get("label")}
    get_child = getattr(cls, "get_child", getattr)

    def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        children = [get_child(node, name) for name in child_names]
        static_values = tuple(getattr(node, name) for name in static_names)
        if PaddedSize in map(type, static_values):
            children += [x.size for x in static_values if type(x) is PaddedSize]
            static_values = tuple(
                Capacity(int(x)) if type(x) is PaddedSize else x for x in static_values
            )
        if host_names:
            static_values = _AuxiliaryData(static_values)
            static_values.host_values = {name: getattr(node, name) for name in host_names}
        return children, static_values

    def unflatten(static_values: Any, children: Any) -> Any:
        remaining = iter(children)
        values = {name: next(remaining) for name in child_names}
        for name, x in zip(static_names, static_values, strict=True):
            values[name] = PaddedSize(x.value, next(remaining)) if type(x) is Capacity else x
        if host_names:
            values |= traced_labels if is_tracing() else static_values.host_values
        return cls(**values)

    # Not `register_dataclass`: it makes classes with the same fields compare equal as trees, and
    # `jit` then sometimes runs one algorithm's program for another.
    jax.tree_util.register_pytree_node(cls, flatten, unflatten)


def is_user_defined(node: Any) -> bool:
    """Return whether the class of `node` is defined outside acojax."""
    return not type(node).__module__.startswith("acojax.")


def is_pytree(node: Any) -> bool:
    return not jax.tree_util.all_leaves([node])


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def unwrap_key(leaf: Any) -> Any:
    """Return the uint32 data of a JAX key, and any other `leaf` unchanged."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def _is_copy(leaf: Any, original: Any) -> bool:
    if leaf is original:
        return True
    copy = np.asarray(unwrap_key(leaf))  # `device_put` may have rounded it to 32 bits.
    return np.array_equal(copy, np.asarray(unwrap_key(original)).astype(copy.dtype), equal_nan=True)
