"""Helpers for your own test suite."""

from keepstep.testing.resume import check_resume

__all__ = ["check_resume"]
