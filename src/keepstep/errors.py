"""keepstep's errors in one module, for programs that are used to writing `tf.errors`."""

from keepstep.runtime.errors import (
    CorruptError,
    KeepstepError,
    MismatchError,
    NotFoundError,
    PartialRestoreError,
    UnsupportedError,
)

__all__ = [
    "CorruptError",
    "KeepstepError",
    "MismatchError",
    "NotFoundError",
    "PartialRestoreError",
    "UnsupportedError",
]
