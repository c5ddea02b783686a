"""Saved values that wait for their live object. Other packages use only the names below."""

from keepstep.pending.restoration import Restoration
from keepstep.pending.tracking import active, awaits, catch_up, look_around, offer, track

__all__ = ["Restoration", "active", "awaits", "catch_up", "look_around", "offer", "track"]
