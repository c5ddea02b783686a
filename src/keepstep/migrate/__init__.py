"""Moving a run from Keras or TensorFlow to PyTorch."""

from keepstep.migrate.moving import to_torch
from keepstep.migrate.report import Pair, Report

__all__ = ["Pair", "Report", "to_torch"]
