"""Running the hooks at an epoch's start again after a resume, so that they take effect once.

The rule is the one that a `Run` applies to the top of an epoch. The hooks run again, with the RNG
states and the small values that they saw the first time. What they do to unsaved objects stays.
What they do to saved state is undone, because the checkpoint has that effect already.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from keepstep.graph import registry
from keepstep.graph.adapter import StateAdapter
from keepstep.graph.sample import is_comparing
from keepstep.loop import marks, rewinding
from keepstep.loop.replaying import digests
from keepstep.manifest import ranks, rng_record

Named = Callable[[], Mapping[str, object]]


class StartHooks:
    """What some hooks saw when they last ran. A checkpoint can track this object.

    Args:
        tracked: Returns the saved objects that keepstep has adapters for, by name.
        owners: Returns the objects that the trainer saves in its own way, such as callbacks, and
            the dicts of its counters.
    """

    def __init__(self, tracked: Named, owners: Named) -> None:
        self._tracked, self._other_owners = tracked, owners
        self._mark: marks.Mark = {}
        self._first: rewinding.Snapshot = {}
        self._restored: rewinding.Snapshot = {}

    def record(self) -> None:
        """Record the current values. Call this just before the hooks run."""
        self._mark, self._first = marks.take(self._tracked()), rewinding.read(self._owners())

    def to_text(self) -> str:
        """Return what a replay needs if the run is saved now, or `""` if nothing is recorded."""
        if not self._mark and not self._first:
            return ""
        changed = rewinding.changes(self._first, self._owners())
        return rng_record.to_text({"mark": self._mark, "changed": changed})

    def load(self, text: str) -> None:
        """Load a result of `to_text`."""
        saved = rng_record.from_text(text or "{}")
        self._mark, self._first, self._restored = (
            saved.get("mark", {}),
            {},
            saved.get("changed", {}),
        )

    def rewind(self) -> rewinding.Rewound:
        """Give the restored objects the values that the hooks saw."""
        marks.apply(self._mark, self._tracked())
        rewound = rewinding.Rewound(self._restored, self._owners)
        self.record()  # The run may be killed again in this epoch.
        return rewound

    @contextmanager
    def replaying(self, saved: Named, restore_if: Callable[[bool], None]) -> Iterator[None]:
        """Return the context in which the hooks run again. All ranks must enter it.

        Args:
            saved: Returns all the saved state that the hooks could change.
            restore_if: Restores the checkpoint again if any rank passes true. That is needed only
                if the hooks have changed more than small values.
        """
        before, restored = digests(saved), marks.take(self._tracked())
        rewound, recorded = self.rewind(), (self._mark, self._first)
        yield

        def forward() -> None:
            rewound.forward()
            marks.apply(restored, self._tracked())

        forward()
        restore_if(not before or digests(saved) != before)
        forward()  # The script may have edited a value, such as a learning rate, since the restore.
        self._mark, self._first = recorded  # The restore may have loaded this object too.

    def _owners(self) -> rewinding.Owners:
        return rewinding.owners_under(self._tracked(), self._other_owners())


class _StartHooksAdapter(StateAdapter):
    holds_user_arrays = False

    def get_state(self, obj: StartHooks) -> dict[str, Any]:
        # The record may differ between two runs that train alike, as a callback's timer does.
        return {"record": "" if is_comparing.get() else obj.to_text()}

    def set_state(self, obj: StartHooks, state: dict[str, Any]) -> None:
        obj.load(state["record"])

    def scope(self, obj: StartHooks) -> str:
        return ranks.PORTABLE


registry.add(_StartHooksAdapter(), StartHooks)
registry.stored_names[StartHooks] = "keepstep.StartHooks"
