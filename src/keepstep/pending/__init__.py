"""Saved values that wait for their live object. Other packages use only the names below."""

from keepstep.pending.graft import PendingGraft
from keepstep.pending.restoration import Restoration
from keepstep.pending.tracking import (
    active,
    awaits,
    catch_up,
    deliver_before_save,
    look_around,
    offer,
    track,
)

__all__ = [
    "PendingGraft",
    "Restoration",
    "active",
    "awaits",
    "catch_up",
    "deliver_before_save",
    "look_around",
    "offer",
    "track",
]
