"""Restores saved values into objects that are created after the restore has returned.

A lazily built layer, for example, does not exist yet when `restore` is called. These words describe
how it still gets its weights:

A saved value is *pending* until a live object *claims* it, which means that the object is matched
with it. To *deliver* a pending value is to restore it into such a new object. A restore stays
*open* while it has values to deliver. Its *anchors* are the live containers, such as modules, that
it has matched and in which it looks for new objects. If a save happens meanwhile, the pending
values are *carried over*: copied from the old checkpoint into the new one.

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
