"""The `keepstep` command."""

from keepstep.cli.app import main

__all__ = ["main"]
