"""The one way of a restore: open, match, verify, apply."""

from keepstep import adapters

__all__ = ["adapters"]
