"""Lightning's checkpoints in keepstep's format, and a `fit` that resumes on the same bits.

All of it works with the `lightning` package and with `pytorch_lightning`.
"""

from keepstep.integrations.lightning.exact import ExactResume
from keepstep.integrations.lightning.loading import load_from_checkpoint
from keepstep.integrations.lightning.plugin import KeepstepIO

__all__ = ["ExactResume", "KeepstepIO", "load_from_checkpoint"]
