"""Hugging Face's `Trainer`, with keepstep's checkpoints."""

from keepstep.integrations.transformers.trainer import KeepstepMixin, KeepstepTrainer

__all__ = ["KeepstepMixin", "KeepstepTrainer"]
