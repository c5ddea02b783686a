"""The one way of a save: capture, plan, copy, write, commit, tidy."""

from keepstep import adapters  # noqa: F401  # This registers the built-in adapters.
