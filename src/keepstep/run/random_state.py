"""The path by which pickles of release 0.1.0 know `RandomState`."""

from keepstep.state.random_state import RandomState

__all__ = ["RandomState"]
