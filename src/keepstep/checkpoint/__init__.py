"""Saving, restoring and reading. The only place where objects meet bytes."""

from keepstep import adapters

__all__ = ["adapters"]
