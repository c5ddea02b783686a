"""Recording the settings that a script starts with, to detect a user's edits at a later resume.

A manager records the initial settings, such as the learning rate, and each save stores that *start
record*. If the script later starts with a different value, the user has edited it, whereas a change
during training is the run's own. The record holds only digests, because a setting may be a secret
that the script removes before it saves.

The warnings that use this record are in `checks`.
"""

import os
import re

from keepstep.checks.base import OverwrittenEdit, RestoreSummary
from keepstep.graph import settings
from keepstep.graph.adapter import Trainable
from keepstep.graph.capture import Capture
from keepstep.manifest import paths, started
from keepstep.manifest.patterns import without_inner
from keepstep.manifest.saved import ROOT
from keepstep.manifest.schema import NodeRef
from keepstep.manifest.started import StartRecord
from keepstep.match.rules import Rules
from keepstep.pending import Restoration
from keepstep.runtime import log
from keepstep.runtime.errors import listed

_GROUP = re.compile(r"(.*)/?param_groups/(\d+)/(.*)")


class InitialSettings:
    """The settings and trainable flags that the objects of one `Checkpoint` started with."""

    def __init__(self) -> None:
        self._settings: dict[str, str] | None = None  # `None` until there is a manager.
        self._trainable: dict[str, bool] = {}
        self._in_use = False  # Whether there has been a save or a restore since the record.
        self._restored: tuple[str, StartRecord | None] = "", None
        # What later saves inherit for their start records. `key` is the key for hashing settings.
        # `digests` covers the edits that a restore has overwritten. For example, the run began with
        # lr=0.1, the script now says 0.2, and the restore has undone that edit. Later saves must
        # then store the digest of 0.1, because the run never used 0.2.
        self._inherited = StartRecord()

    def record(self, root: object, folder: str) -> None:
        """Record the settings for the manager of `folder`, unless another manager already has."""
        if self._settings is not None:
            return
        self._read(root)
        self._inherited = StartRecord(started.key_for(folder))
        source, saved = self._restored
        self._in_use = saved is not None and os.path.dirname(source) == folder
        if saved is not None and self._in_use:  # The restore has replaced the initial values.
            self._settings, self._inherited = {}, saved

    def record_again(self, root: object) -> None:
        """Read the settings again, to include objects attached since the manager was created.

        This does nothing without a manager, or after the first save or restore.
        """
        if self._settings is not None and not self._in_use:
            self._read(root)

    def store(self, capture: Capture) -> None:
        """Store the start record in the root node of a save's graph."""
        self._in_use = True
        if self._settings is None or type(capture.root) is not NodeRef:
            return
        initial, carried, root = self._trainable, self._inherited, capture.nodes[capture.root.index]
        now = {info.key: info.role == "trainable" for info in capture.arrays if info.role}
        # A custom `state_dict` may return copies of the weights.
        if not initial.keys() <= now.keys():
            weights = settings.weights(capture.walked)
            now |= {path: adapter.view(obj).role == "trainable" for path, adapter, obj in weights}
        changed = {path: now[path] for path, was in initial.items() if now.get(path, was) != was}
        digests = {path: carried.digest(text) for path, text in self._settings.items()}
        tracked = set(paths.segments_of(root))
        digests = {
            path: digest
            for path, digest in (digests | carried.digests).items()
            if path.partition("/")[0] in tracked
        }
        if digests or initial:
            started.store(StartRecord(carried.key, digests, changed), root)

    def apply_restore(
        self, root: object, restoration: Restoration, *, resuming: bool
    ) -> RestoreSummary | None:
        """After a restore, compare the script's settings with the checkpoint's start record.

        If `resuming`, this also freezes and unfreezes weights as the run had.

        Returns:
            A summary for the checks, or `None` if no manager has recorded any settings.
        """
        saved = started.read(restoration.graph.node(restoration.graph.at(ROOT)))
        self._in_use, self._restored = True, (restoration.source, saved)
        if self._settings is None:
            return None
        summary = RestoreSummary(restoration.source, trainable_at_start=self._trainable)
        if resuming and saved is not None:
            summary.trainable_not_restored = self._set_trainable(root, saved, restoration.rules)
        elif resuming:
            summary.trainable_as_saved = self._saved_flags(restoration)
        if saved is not None:
            summary.overwritten_edits = self._carry_edits(root, self._settings, saved, restoration)
        return summary

    def _read(self, root: object) -> None:
        """Record the current settings as the initial ones.

        Once an optimizer or a scheduler has stepped, its settings are no longer the initial ones.
        An earlier record is then kept, and a first record leaves those settings out.
        """
        now = settings.read(root)
        settings.watch_steps(root)
        if not now.begun or self._settings is None:
            self._settings = now.of_configs | ({} if now.begun else now.of_training)
            self._trainable = now.trainable

    def _set_trainable(self, root: object, saved: StartRecord, rules: Rules) -> list[str]:
        """Freeze and unfreeze weights as the run had. Returns the paths for which that fails."""
        done: list[str] = []
        failed: list[str] = []
        for path, adapter, weight in settings.weights(root) if self._trainable else ():
            wanted = saved.trainable.get(rules.whole_saved_path(path), self._trainable.get(path))
            if wanted is None or rules.kept.covering(path):
                continue
            if wanted != (adapter.view(weight).role == "trainable"):
                if isinstance(adapter, Trainable):
                    adapter.set_trainable(weight, wanted)
                    done.append(path)
                else:
                    failed.append(path)
        if done:
            log.info(f"Froze or unfroze {listed(done)}, as the run had")
        return failed

    def _saved_flags(self, restoration: Restoration) -> dict[str, bool]:
        """The saved `requires_grad` of each restored PyTorch parameter, by its live path."""
        rules, arrays = restoration.rules, restoration.graph.arrays
        saved = {a.key: a.role == "trainable" for a in arrays if a.origin == "torch.parameter"}
        return {
            path: saved[saved_path]
            for path in (self._trainable if saved else ())
            if (saved_path := rules.whole_saved_path(path)) in saved
            and not rules.kept.covering(path)
        }

    def _carry_edits(
        self, root: object, initial: dict[str, str], saved: StartRecord, restoration: Restoration
    ) -> list[OverwrittenEdit]:
        """Find the user's edits that a restore has overwritten, and store them in `_inherited`.

        `initial` has the settings that this script started with, and `saved` is the checkpoint's
        start record.

        Returns:
            Those edits, except for the ones that the previous restore had overwritten too.
        """
        edits, already_carried = _edits(initial, saved, restoration), self._inherited.digests
        if initial:
            self._inherited = StartRecord(saved.key)
        if not edits:
            return []
        after = settings.read(root)
        now = after.of_configs | after.of_training
        overwritten = {p: d for p, d in edits.items() if now.get(p, initial[p]) != initial[p]}
        self._inherited = StartRecord(saved.key, overwritten)
        return [
            OverwrittenEdit(path, initial[path], now[path], saved.digest(now[path]) == digest)
            for path, digest in overwritten.items()
            if path not in already_carried
        ]


def _edits(now: dict[str, str], then: StartRecord, restoration: Restoration) -> dict[str, str]:
    """Find the settings that the user has edited, and map each live path to its saved digest.

    `now` has the settings that this script started with, and `then` is the checkpoint's start
    record. Parameter groups are compared as the restore paired them, even if they were reordered.
    """
    optimizers = restoration.ledger.optimizers
    orders = {without_inner(path): pairing.order() for path, pairing in optimizers.items()}
    regrouped = any(order != list(range(len(order))) for order in orders.values())
    edits = {}
    for path, text in now.items():
        saved = restoration.rules.whole_saved_path(path)
        if found := _GROUP.fullmatch(path):
            group = dict(enumerate(orders.get(found[1].rstrip("/"), ()))).get(int(found[2]))
            saved = saved.replace(f"param_groups/{found[2]}/", f"param_groups/{group}/")
        elif regrouped and text.startswith("["):  # A list with one value per parameter group.
            continue
        if saved in then.digests and then.digests[saved] != then.digest(text):
            edits[path] = then.digests[saved]
    return edits
