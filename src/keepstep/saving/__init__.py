"""The one way of a save: capture, plan, copy, write, commit, tidy."""

from keepstep import adapters

__all__ = ["adapters"]
