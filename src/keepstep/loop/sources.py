"""The loaders that a script passes to `Run.batches`, each inside a `ResumableLoader`.

A *pass* is one loop over a loader. A loader that the script created before its loops lasts from
pass to pass, and is saved under the name of its variable. Any other loader is saved only during its
one pass, under a name that starts with `#`.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

from keepstep.data import seeding
from keepstep.data.loader import ResumableLoader, strategy_of
from keepstep.data.replay import END
from keepstep.graph.copies import independent_copy
from keepstep.loop import callers

# The name of a loader that has no variable, in the loop that counts the steps.
COUNTING = "#steps"


class Source:
    """One loader, and the pass over it.

    Attributes:
        iterable: The loader as the script has it.
        is_open: Whether a pass has begun and has not been left.
        is_in_use: Whether a running loop takes its batches from it.
    """

    def __init__(self, iterable: Iterable[object]) -> None:
        self.iterable = iterable
        self.is_wrapped = isinstance(iterable, ResumableLoader)
        self.loader = (
            iterable if isinstance(iterable, ResumableLoader) else ResumableLoader(iterable)
        )
        self.is_open = self.is_in_use = False
        self._batches: Iterator[object] = iter(self.loader)
        self._length: int | None = None
        # A batch that was loaded early, and the state from before it.
        self._ahead: tuple[object, dict[str, Any]] | None = None

    def begin(self, epoch: int) -> None:
        """Start to take batches. An open pass continues, and a new one has at least that number."""
        loader = self.loader
        # An iterator cannot start again, and the script's own wrapper keeps its own position.
        goes_on = isinstance(self.iterable, Iterator) and loader.index
        if not (self.is_open or self.is_wrapped or goes_on):
            loader.set_epoch(max(epoch, loader.epoch + bool(loader.index)))
            self._ahead = None
        self.is_open = self.is_in_use = True
        self._batches, self._length = iter(loader), None
        with contextlib.suppress(TypeError):
            self._length = len(loader)

    def next(self) -> object:
        """Return the next batch, or `END`."""
        if self._ahead is None:
            return next(self._batches, END)
        batch, self._ahead = self._ahead[0], None
        return batch

    def is_used_up(self) -> bool:
        """Whether the loader's length shows that the pass has no more batches."""
        return self.loader.index == self._length

    def look_ahead(self) -> bool:
        """Return whether there is another batch. Without a length, that batch is loaded now."""
        if self._length is None and self._ahead is None and not self.is_wrapped:
            state = independent_copy(self.loader.state_dict())
            self._ahead = next(self._batches, END), state
        return self._ahead is None or self._ahead[0] is not END

    def get_state(self) -> dict[str, Any]:
        """Return the position before the next batch."""
        state = self.loader.state_dict() if self._ahead is None else self._ahead[1]
        return state | {"is_open": self.is_open}

    def set_state(self, state: dict[str, Any]) -> None:
        """Load a result of `get_state`."""
        self.loader.load_state_dict(state)
        self.is_open, self._ahead, self._batches = state["is_open"], None, iter(self.loader)


class Sources:
    """All loaders of one run."""

    def __init__(self) -> None:
        self.live: dict[str, Source] = {}
        # The saved states of the loaders that this process has not been given yet.
        self._waiting: dict[str, dict[str, Any]] = {}
        self._names: dict[int, tuple[weakref.ref[object], str]] = {}

    def record_variables(self, *, is_replay: bool) -> None:
        """Record which loaders the script has now, before a loop."""
        earlier = {name for _, name in self._names.values()}
        self._names = {key: found for key, found in self._names.items() if found[0]() is not None}
        for name, value in callers.iterables():
            # A list or a range has no weak reference, and no state that outlasts a pass.
            with contextlib.suppress(TypeError):
                is_new = id(value) not in self._names
                self._names.setdefault(id(value), (weakref.ref(value), name))
                if is_new and name in earlier and not is_replay:
                    self._waiting.pop(name, None)  # That was the state of its earlier loader.

    def take(
        self, name: str, iterable: Iterable[object], tracked_rngs: Callable[[], list[object]]
    ) -> Source:
        """Return the source for a loader, in the state that it has under `name`, if any.

        `tracked_rngs` returns the RNGs that the checks of a restored loader must not disturb.
        """
        earlier = self.live.get(name)
        if earlier is not None and earlier.iterable is iterable:
            return earlier
        state = earlier.get_state() if earlier else self._waiting.pop(name, None)
        if earlier is not None and not earlier.is_open:  # The variable has a new loader.
            state = None
        if state is None:
            source = Source(iterable)
        else:
            with seeding.preserved([]):  # The saved run has already drawn the loader's seeds.
                source = Source(iterable)
        if state is not None:
            source.set_state(state)
            strategy_of(source.loader).restored_rngs = tracked_rngs()
        self.live[name] = source
        return source

    def deliver(self, tracked_rngs: Callable[[], list[object]]) -> None:
        """Give the script's loaders their saved states, if those are from between two passes."""
        for reference, name in self._names.values() if self._waiting else ():
            loader, state = reference(), self._waiting.get(name)
            if loader is not None and state is not None and not state["is_open"]:
                self.take(name, cast("Iterable[object]", loader), tracked_rngs)

    def name_of(self, iterable: object, *, counts_steps: bool = False) -> str:
        """Return the name under which to save a loader that a loop is about to use."""
        reference, name = self._names.get(id(iterable), (lambda: None, ""))
        names = itertools.chain(
            [name] if reference() is iterable else [],
            [COUNTING] if counts_steps else [],
            (f"#{type(iterable).__name__}-{number}" for number in itertools.count()),
        )
        return next(n for n in names if n not in self.live or not self.live[n].is_in_use)

    def close(self, name: str) -> None:
        """Leave the pass over a loader, whether or not it has ended."""
        if name.startswith("#"):
            self.live.pop(name, None)
            self._waiting.pop(name, None)
        elif name in self.live:
            self.live[name].is_open = self.live[name].is_in_use = False
        elif name in self._waiting:
            self._waiting[name]["is_open"] = False

    def get_state(self) -> dict[str, dict[str, Any]]:
        """Return the state of each loader by name."""
        states = self._waiting | {name: source.get_state() for name, source in self.live.items()}
        return dict(sorted(states.items()))

    def set_state(self, states: dict[str, dict[str, Any]]) -> None:
        """Load a result of `get_state`. A loop that is running continues from there."""
        self._waiting = dict(states)
        self.live = {name: source for name, source in self.live.items() if name in states}
        for name, source in self.live.items():
            source.set_state(self._waiting.pop(name))
