"""A `Checkpoint` of everything that an `Accelerator` has prepared."""

from keepstep.integrations.accelerate.tracking import checkpoint

__all__ = ["checkpoint"]
