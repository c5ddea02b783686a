"""Saved values that wait for a live object, which is created after the restore.

Other packages use only the names below.
"""

from keepstep.pending.carry_over import CarryOver
from keepstep.pending.open_restores import (
    active,
    deliver_before_restore,
    deliver_before_save,
    deliver_to_new_objects,
    has_pending,
    offer,
    track,
)
from keepstep.pending.restoration import Restoration

__all__ = [
    "CarryOver",
    "Restoration",
    "active",
    "deliver_before_restore",
    "deliver_before_save",
    "deliver_to_new_objects",
    "has_pending",
    "offer",
    "track",
]
