"""The pipeline that every save goes through: capture, plan, copy, write, commit and tidy."""

from keepstep import adapters  # noqa: F401  # This registers the built-in adapters.
