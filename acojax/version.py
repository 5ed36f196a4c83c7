"""The version, which a clone that is not installed knows too."""

VERSION = "0.4.0"
