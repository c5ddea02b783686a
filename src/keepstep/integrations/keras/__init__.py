"""Resuming `model.fit`, in Keras 3 and in `tf_keras`. Only the model's own Keras is imported."""

from keepstep.integrations.keras.callback import (
    CheckpointManagerCallback,
    build_checkpoint_callback,
)
from keepstep.integrations.keras.rebuilding import load_model

__all__ = ["CheckpointManagerCallback", "build_checkpoint_callback", "load_model"]
