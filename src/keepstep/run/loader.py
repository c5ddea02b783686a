"""The path by which checkpoints and pickles of release 0.1.0 know `ResumableLoader`."""

from keepstep.data.loader import ResumableLoader

__all__ = ["ResumableLoader"]
