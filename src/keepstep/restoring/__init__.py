"""The one way of a restore: open, match, verify, apply."""

from keepstep import adapters  # noqa: F401  # This registers the built-in adapters.
