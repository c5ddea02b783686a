"""Makes a `keepstep.Checkpoint` work in TensorFlow wherever a `tf.train.Checkpoint` does."""

import numpy as np

from keepstep import tf_spellings
from keepstep.adapters.tensorflow import private


def install() -> None:
    """Make every `Checkpoint` a trackable object, and let sessions fetch its `save_counter`."""
    tf_spellings.Trackable.__bases__ = (private.TrackedByAttributes,)
    private.let_sessions_fetch(tf_spellings.SaveCounter, np.int64)
