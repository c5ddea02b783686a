"""The path by which pickles of release 0.1.0 know `PerRank`."""

from keepstep.state.per_rank import PerRank

__all__ = ["PerRank"]
