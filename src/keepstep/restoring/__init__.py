"""The pipeline that every restore goes through: open, match, verify, apply."""

from keepstep import adapters  # noqa: F401  # This registers the built-in adapters.
