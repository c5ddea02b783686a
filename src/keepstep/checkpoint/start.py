"""Telling what the run has changed from what the user has edited.

A manager records the settings that the script starts with, and each save stores that record. When
a script later starts with another value, somebody has edited it. The record has only digests, since
a setting may be a secret that the script removes before it saves.
"""

import os
import re

from keepstep.graph import settings
from keepstep.graph.capture import Capture
from keepstep.manifest import paths, started
from keepstep.manifest.patterns import Patterns, generalised, without_inner
from keepstep.manifest.saved import ROOT
from keepstep.manifest.schema import NodeRef
from keepstep.manifest.started import StartRecord
from keepstep.match.rules import Rules
from keepstep.pending import Restoration
from keepstep.runtime import log
from keepstep.runtime.errors import listed
from keepstep.runtime.warnings import warn

_MOST_SHOWN = 4
# Any other text may be a secret, and stays out of warnings.
_SHOWN = re.compile(r"(?:True|False|None|[][, .e\d+-])+")
_GROUP = re.compile(r"(.*)/?param_groups/(\d+)/(.*)")

_UNDER_SCHEDULE = (
    " A rate that is kept is the schedule's first, so in a loop of your own set it after the "
    "restore to what the new schedule gives at this step."
)


class Start:
    """What the script that has one `Checkpoint` started with."""

    def __init__(self) -> None:
        self._settings: dict[str, str] | None = None  # Until there is a manager.
        self._trainable: dict[str, bool] = {}
        self._in_use = False  # Whether there has been a save or a restore since the record.
        self._restored: tuple[str, StartRecord | None] = "", None
        # The key for digests and, where a restore has overwritten an edit, the digest of the value
        # that the run goes on from.
        self._carried = StartRecord()

    def record(self, root: object, folder: str) -> None:
        """Record the settings for the manager of a folder, unless another has done so."""
        if self._settings is not None:
            return
        self._read(root)
        self._carried = StartRecord(started.key_for(folder))
        source, saved = self._restored
        self._in_use = saved is not None and os.path.dirname(source) == folder
        if saved is not None and self._in_use:  # The live values are the run's by now.
            self._settings, self._carried = {}, saved

    def record_again(self, root: object) -> None:
        """Before the first restore, take in what was attached after the manager was made."""
        if self._settings is not None and not self._in_use:
            self._read(root)

    def look(self, capture: Capture) -> None:
        """Store the record in a save."""
        self._in_use = True
        if self._settings is None or type(capture.root) is not NodeRef:
            return
        first, carried, root = self._trainable, self._carried, capture.nodes[capture.root.index]
        now = {info.key: info.role == "trainable" for info in capture.arrays if info.role}
        if not first.keys() <= now.keys():  # A module's own state dict may give copies.
            weights = settings.weights(capture.walked)
            now |= {path: adapter.view(obj).role == "trainable" for path, adapter, obj in weights}
        changed = {path: now[path] for path, was in first.items() if now.get(path, was) != was}
        digests = {path: carried.digest(text) for path, text in self._settings.items()}
        tracked = set(paths.segments_of(root))
        digests = {
            path: digest
            for path, digest in (digests | carried.digests).items()
            if path.partition("/")[0] in tracked
        }
        if digests or first:
            started.store(StartRecord(carried.key, digests, changed), root)

    def tell(self) -> None:
        """A save has nothing to tell of."""

    def compare(
        self, root: object, restoration: Restoration, harmless: Patterns, *, resuming: bool
    ) -> None:
        """After a restore: warn of the edits that it has overwritten, and set what is frozen."""
        saved = started.read(restoration.graph.node(restoration.graph.at(ROOT)))
        self._in_use, self._restored = True, (restoration.source, saved)
        if self._settings is None:
            return
        if resuming and saved is not None:
            self._set_trainable(root, saved, restoration.rules, harmless)
        elif resuming:
            self._warn_of_unexplained_flags(restoration, harmless)
        if saved is not None:
            self._warn_of_edits(root, self._settings, saved, restoration, harmless)

    def _read(self, root: object) -> None:
        now = settings.read(root)
        settings.watch_steps(root)
        if not now.begun or self._settings is None:
            self._settings = now.of_configs | ({} if now.begun else now.of_training)
            self._trainable = now.trainable

    def _set_trainable(
        self, root: object, saved: StartRecord, rules: Rules, harmless: Patterns
    ) -> None:
        done: list[str] = []
        stuck: list[str] = []
        for path, adapter, weight in settings.weights(root) if self._trainable else ():
            wanted = saved.trainable.get(rules.whole_saved_path(path), self._trainable.get(path))
            if wanted is None or rules.kept.covering(path):
                continue
            if wanted != (adapter.view(weight).role == "trainable"):
                (done if adapter.set_trainable(weight, wanted) else stuck).append(path)
        if done:
            log.info(f"Froze or thawed {listed(done)}, as the run had")
        if stuck := [path for path in stuck if not harmless.covering(path)]:
            warn(
                "trainable-differs",
                f"The run had frozen or thawed {listed(stuck)}, which a restore cannot do for you. "
                "Set their layers' trainable as it was, and compile again. If your script does so "
                "after the restore, pass their paths as harmless= to the manager.",
            )

    def _warn_of_unexplained_flags(self, restoration: Restoration, harmless: Patterns) -> None:
        rules, arrays = restoration.rules, restoration.graph.arrays
        saved = {a.key: a.role == "trainable" for a in arrays if a.origin == "torch.parameter"}
        different = [
            path
            for path, trainable in (self._trainable.items() if saved else ())
            if saved.get(rules.whole_saved_path(path), trainable) != trainable
            and not (rules.kept.covering(path) or harmless.covering(path))
        ]
        if different:
            warn(
                "trainable-differs",
                f"{listed(different)} had another requires_grad in {restoration.source}, which has "
                "no record of whether the run or an edit changed that. They stay as they are now. "
                "If the run froze or thawed them, do so again after this restore.",
            )

    def _warn_of_edits(
        self,
        root: object,
        first: dict[str, str],
        saved: StartRecord,
        restoration: Restoration,
        harmless: Patterns,
    ) -> None:
        edits, told = _edits(first, saved, restoration), self._carried.digests
        if first:
            self._carried = StartRecord(saved.key)
        if not edits:
            return
        after = settings.read(root)
        now = after.of_configs | after.of_training
        overwritten = {p: digest for p, digest in edits.items() if now.get(p, first[p]) != first[p]}
        self._carried = StartRecord(saved.key, overwritten)
        lost = [p for p in overwritten if p not in told and not harmless.covering(p)]
        if lost:
            changes = [_change(p, now[p], first[p], saved.digest(now[p]) == edits[p]) for p in lost]
            is_scheduled = any(path.endswith("/initial_lr") for path in lost)
            warn(
                "overwritten-edit",
                "The script starts with other settings than the run did, and restoring "
                f"{restoration.source} has overwritten these edits: "
                f"{listed(changes, _MOST_SHOWN)}. "
                f"To keep them, pass keep_live={generalised(lost)!r} for one restart. To go on "
                "with the run's values, undo the edits or pass their paths as harmless= to the "
                f"manager.{_UNDER_SCHEDULE if is_scheduled else ''}",
            )


def _edits(now: dict[str, str], then: StartRecord, restoration: Restoration) -> dict[str, str]:
    """The settings that have another value now, with the digest of the one that they had then."""
    optimizers = restoration.ledger.optimizers
    orders = {without_inner(path): pairing.order() for path, pairing in optimizers.items()}
    regrouped = any(order != list(range(len(order))) for order in orders.values())
    edits = {}
    for path, text in now.items():
        saved = restoration.rules.whole_saved_path(path)
        if found := _GROUP.fullmatch(path):
            group = dict(enumerate(orders.get(found[1].rstrip("/"), ()))).get(int(found[2]))
            saved = saved.replace(f"param_groups/{found[2]}/", f"param_groups/{group}/")
        elif regrouped and text.startswith("["):  # Such as a scheduler's rate for each group.
            continue
        if saved in then.digests and then.digests[saved] != then.digest(text):
            edits[path] = then.digests[saved]
    return edits


def _change(path: str, restored: str, edited: str, is_first_value: bool) -> str:
    """Describe an edit. The run's first value is known only if the run has not changed it."""
    if not (_SHOWN.fullmatch(restored) and _SHOWN.fullmatch(edited)):
        return path
    return (
        f"{path} ({_short(restored)} {'then' if is_first_value else 'saved'}, {_short(edited)} now)"
    )


def _short(text: str) -> str:
    return text if len(text) <= 40 else f"{text[:37]}..."
