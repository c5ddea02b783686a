"""`Replay`: resuming a run, and undoing what the script does on its way to the saved position."""

import contextlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import xxhash

from keepstep import job
from keepstep.checkpoint import global_rngs
from keepstep.checkpoint.checkpoint import saves_of
from keepstep.checkpoint.status import set_quiet
from keepstep.graph import live, registry, settings
from keepstep.graph.digest import digest, layout_in
from keepstep.loop import gradients, marks, modes, position, rewinding, shuffles
from keepstep.loop.position import Position
from keepstep.manifest import paths, rng_record
from keepstep.manifest.patterns import generalised
from keepstep.manifest.saved import Holds
from keepstep.match.rules import Rules
from keepstep.run.manager import CheckpointManager, parts_of, restore_again
from keepstep.runtime import log
from keepstep.runtime.errors import listed

_THREADS = 8
_SETUP, _TOP = "setup", "top of the epoch"
_EDITED = "The script has changed {} since it resumed."


class Replay:
    """Takes the tracked objects to the saved state, and back to it after replayed code.

    Args:
        keywords: The keywords for `restore_or_initialize`.

    Attributes:
        is_on: Whether the script is on its way to the saved position.
        shown_step: During replayed code, the step at which that code first ran.
    """

    def __init__(
        self, manager: CheckpointManager, place: Position, keywords: Mapping[str, Any]
    ) -> None:
        self._manager, self._position, self._keywords = manager, place, dict(keywords)
        self._root, self._run = manager.checkpoint, parts_of(manager)[0]
        self.is_on = False
        self.shown_step: int | None = None
        # The saved state, and whether no code of the script has run since the objects held it.
        self._mark: marks.Mark = {}
        self._digest: dict[str, str] = {}
        self._is_untouched = True
        self._saved_names: set[str] = set()
        self._rules, self._warns_of_unclaimed = Rules(), False
        # The mark and the settings with which the setup code began, until the first loop.
        self._before_setup: tuple[marks.Mark, dict[str, str]] | None = None
        # The modes with which the outermost loop began, and copies from the top of the epoch.
        self._first_modes: dict[str, bool] = {}
        self._unshuffled: dict[str, Any] | None = None
        self._at_top: rewinding.Snapshot = {}
        self._rewound: rewinding.Rewound | None = None
        # Reads the inputs of the epoch's running loop, and what it read when that loop began.
        self._read_inputs: Callable[[], dict[str, str]] = dict
        self._first_inputs: dict[str, str] = {}

    def resume(self) -> None:
        """Restore the latest checkpoint, if there is one."""
        if self._manager.restore_or_initialize(**self._keywords) is None:
            return
        place, root = self._position, self._root
        self.warn_of_unclaimed(False)
        if not place.was_restored:  # A manager without a `Run` has saved it.
            place.counters.step = self._run.previous_step
        # A later assignment has to replace the saved value, and must not be given it.
        for name in place.facts.assigned:
            if name not in vars(root):
                setattr(root, name, None)
        self.adopt_gradients()
        self.begin()
        rules = {k: v for k, v in self._keywords.items() if k not in ("options", "run_id")}
        self._rules = Rules(**rules)

    def warn_of_unclaimed(self, warns: bool) -> None:
        """Choose whether saved values without an object cause a warning, as they must in training.

        A script that only evaluates, or has nothing left to train, needs no optimizer.
        """
        self._warns_of_unclaimed = warns
        set_quiet(self._manager.restore_status, not warns)

    def adopt_gradients(self) -> None:
        """After a restore, give the parameters the saved gradients, or none."""
        if self._position.facts.has_gradients:
            gradients.track(self._root)
        else:
            gradients.clear(self._root)

    def begin(self) -> None:
        """Start a replay. The objects are as in the checkpoint that was last saved or restored."""
        if self._position.facts.has_gradients:
            gradients.track(self._root)
        self._mark, self._digest = marks.take(self._root), self._read()
        self._rules, self._saved_names = Rules(partial=True), set(self._tracked())
        self.is_on, self._is_untouched, self._position.was_restored = True, True, False

    def abandon(self) -> None:
        """After a restore that the script has made by itself, take that state as it is."""
        self._position.was_restored = False
        self.adopt_gradients()
        gradients.untrack(self._root)
        self.is_on, self.shown_step, self._before_setup = False, None, None
        self._unshuffled, self._first_inputs, self._at_top, self._rewound = None, {}, {}, None

    def begin_setup(self) -> None:
        """Hand over to the code between the creation of the `Run` and its first loop."""
        self.hand_over(_SETUP)
        self.shown_step = None
        self._before_setup = marks.take(self._root), self._settings()

    def record_setup(self) -> None:
        """At a run's first start, record what the setup code has drawn and changed so far."""
        if self._before_setup is not None:
            (mark, before), facts = self._before_setup, self._position.facts
            after, now = marks.take(self._root), self._settings()
            drawn = {path: old for path, old in mark.items() if _differs(old, after.get(path))}
            facts.marks[_SETUP] = self._position.counters.step, drawn
            facts.settings = {path: text for path, text in now.items() if before.get(path) == text}

    def end_setup(self) -> bool:
        """At the first loop, undo a replayed setup, or record what a first one has done.

        Returns whether the script has edited a setting, so that the objects need a new save. An
        edit is a new value for a setting that the setup of the earlier starts had left alone.
        """
        if not self.is_on:
            self.record_setup()
        setup, self._before_setup = self._before_setup, None
        if setup is None or not self.is_on:
            return False
        before, now, facts = setup[1], self._settings(), self._position.facts
        edits = [
            path
            for path, first in facts.settings.items()
            if path in now and now[path] not in (first, before.get(path))
        ]
        if undone := self.undo(edits):
            log.notice(
                "The code between Run(...) and the loop has changed "
                f"{listed(generalised(undone))}. The resumed run continues with the saved values "
                "instead."
            )
        facts.settings |= {path: now[path] for path in edits}
        if not job.on_any_rank(self._run.tiers.options, "looking for edits", bool(edits)):
            return False
        self._run.check_resume(_EDITED.format(listed(edits) or "a setting"))
        return True

    def begin_loop(self) -> None:
        """Before an outermost loop, look at the modes, to tell later which ones it has changed."""
        if self._position.counters.is_inside and not self.is_on:  # It was interrupted.
            modes.apply(self._position.facts.modes, self._root)
        self._first_modes = modes.read(self._root)

    def begin_epoch(self, *, needs_mark: bool) -> None:
        """Hand over to the top of an epoch. Unless that is replayed code, the replay ends here."""
        place = self._position
        if self.is_on and place.counters.is_inside:
            shuffles.take_back(place.facts.shuffles, self._tracked())
            self.hand_over(_TOP)
            self._rewound = rewinding.Rewound(place.facts.rewind, self._owners)
        else:
            self.arrive()
            # A loader that got its state only in `batches` would lose what the top does to it.
            place.sources.deliver(lambda: marks.tracked_rngs(self._root))
            if not needs_mark:
                return
            self.record(_TOP)
        self._unshuffled = shuffles.copies(self._tracked())
        self._at_top = rewinding.read(self._owners())

    def end_epoch(self) -> None:
        """Drop what was kept to replay the top of the epoch."""
        facts = self._position.facts
        facts.marks.pop(_TOP, None)
        facts.shuffles, self._unshuffled = {}, None
        facts.rewind, self._at_top = {}, {}

    def watch_inputs(self, read: Callable[[], dict[str, str]]) -> list[str]:
        """Read the inputs of an epoch's loop. Return those that differ from the saved ones."""
        self._read_inputs, self._first_inputs = read, read()
        saved = self._position.facts.inputs
        return sorted(
            name for name, now in self._first_inputs.items() if saved.get(name, now) != now
        )

    def before_save(self) -> None:
        """Record the modes that the loops have changed, and what the top of this epoch has done."""
        if self.is_on:
            return
        facts, first = self._position.facts, self._first_modes
        facts.modes = {
            path: mode
            for path, mode in modes.read(self._root).items()
            if path in facts.modes or mode != first.get(path, mode)
        }
        # An input that the loop changes is a sum, or another name for the weights.
        facts.inputs = dict(sorted(self._first_inputs.items() & self._read_inputs().items()))
        if self._unshuffled is not None:
            facts.shuffles = shuffles.since(self._unshuffled, self._tracked())
            facts.rewind = rewinding.changes(self._at_top, self._owners())

    def record(self, point: str) -> None:
        """Take a mark for the code that follows a point in the script."""
        self._position.facts.marks[point] = self._position.counters.step, marks.take(self._root)

    def record_after(self, loop: str, number: int) -> None:
        """Take a mark after a loop, in place of the one after the previous loop of that kind."""
        facts = self._position.facts
        facts.marks = {at: mark for at, mark in facts.marks.items() if not at.startswith(loop)}
        self.record(f"{loop}{number}")

    def hand_over(self, point: str = "") -> None:
        """Let the script run replayed code, with the mark that was taken at `point`, if any."""
        self._is_untouched = False
        if self.is_on and point in self._position.facts.marks:
            self.shown_step, mark = self._position.facts.marks[point]
            marks.apply(mark, self._root)

    def arrive(self) -> None:
        """End the replay, since the script has reached the saved position."""
        if self.is_on:
            self.undo()
            modes.apply(self._position.facts.modes, self._root)
            gradients.untrack(self._root)
            self.is_on, self._mark, self._digest = False, {}, {}
            if not self._run.attempt.has_saved:  # Only now are the script's variables as they were.
                self._run.check_resume()

    def undo(self, kept: list[str] | None = None) -> list[str]:
        """Return to the saved state, except at the paths in `kept`. Return what had changed."""
        self.shown_step = None
        if self._is_untouched:
            return []
        root, place, kept = self._root, self._position, kept or []
        if self._rewound is not None:
            self._rewound.forward()
            self._rewound = None
        mark = {path: value for path, value in self._mark.items() if path not in kept}
        marks.apply(mark, root)
        self.adopt_gradients()
        now = self._read()
        changed = [p for p in now | self._digest if now.get(p) != self._digest.get(p)]
        changed = [path for path in changed if path not in kept]
        # Hashing the live arrays is much cheaper than another download, which is rarely needed.
        if job.on_any_rank(self._run.tiers.options, "undoing a replay", bool(changed) or not now):
            # The script may assign data that it did not have when it made the checkpoint.
            added = [name for name in place.facts.assigned if name not in self._saved_names]
            keep_live = [*self._rules.kept.texts, *kept, *added]
            marks.clear(self._reshaped(changed, now), root)
            place.is_locked = True
            try:
                restore_again(self._manager, replace(self._rules, keep_live=keep_live))
            finally:
                place.is_locked = False
            self.warn_of_unclaimed(self._warns_of_unclaimed)
            global_rngs.resume(saves_of(root))
            marks.apply(mark, root)
            known, self._digest = self._digest, self._read()
            changed = [path for path in changed if path in known]
        self._is_untouched = True
        return changed

    def _reshaped(self, changed: list[str], now: dict[str, str]) -> list[str]:
        """Return the paths of the data that has another dtype or shape now, as a reset sum has."""
        data = {paths.spell(name) for name, obj in self._tracked().items() if is_data(obj)}
        return [
            path
            for path in changed
            if path in now
            and path in self._digest
            and path.partition("/")[0] in data
            and layout_in(now[path]) != layout_in(self._digest[path])
        ]

    def _tracked(self) -> dict[str, object]:
        return {name: obj for name, obj in vars(self._root).items() if name != position.NAME}

    def _owners(self) -> rewinding.Owners:
        return rewinding.owners_under(self._tracked())

    def _read(self) -> dict[str, str]:
        return digests(self._tracked)

    def _settings(self) -> dict[str, str]:
        """Return a hash of each tracked number, and of each setting of an optimizer or a config."""
        tracked = self._tracked()
        found = settings.read(tracked)
        numbers = {name: repr(obj) for name, obj in tracked.items() if type(obj) in (int, float)}
        texts = found.of_training | found.of_configs | numbers
        return {
            path: xxhash.xxh3_64_hexdigest(ascii(text).encode()) for path, text in texts.items()
        }


def digests(objects: Callable[[], Mapping[str, object]]) -> dict[str, str]:
    """Return a digest of each value in `objects()`, or nothing if any of them cannot be read."""
    with contextlib.suppress(Exception), ThreadPoolExecutor(_THREADS) as pool:
        tracked = objects()
        found = digest(tracked, pool.map, with_empty=True)
        frozen = [path for path, trains in settings.read(tracked).trainable.items() if not trains]
        return {"": ""} | found | {path: f"frozen {found.get(path)}" for path in frozen}
    return {}


def is_data(value: object) -> bool:
    """Whether a restore can create such a value without being given an object for it."""
    return registry.knows(type(value)) and Holds.OBJECTS not in live.holds(value, "")


def _differs(old: object, new: object) -> bool:
    return rng_record.to_text(old) != rng_record.to_text(new)
