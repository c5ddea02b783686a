"""Moving a run from Keras or TensorFlow to PyTorch."""

from keepstep.migrate.migration_report import Pair, Report
from keepstep.migrate.moving import to_torch

__all__ = ["Pair", "Report", "to_torch"]
