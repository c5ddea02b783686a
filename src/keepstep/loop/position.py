"""`Position`: where a script is in its loops. A `Run` tracks it under the name `loop`."""

from typing import Any

import msgspec

from keepstep.graph import registry
from keepstep.graph.adapter import StateAdapter
from keepstep.graph.sample import is_comparing
from keepstep.loop.marks import Mark
from keepstep.loop.rewinding import Snapshot
from keepstep.loop.sources import Sources
from keepstep.manifest import ranks, rng_record

NAME = "loop"


class Counters(msgspec.Struct):
    """How far the loops have got.

    Attributes:
        step: How many steps have finished.
        epoch: How many epochs have finished.
        outer: Which of the script's outermost loops this is, from 0.
        call: The call that made that loop, such as `epochs(10)`.
        first_epoch: How many epochs had finished when that loop began.
        inner: How many loops have ended within the current epoch.
        has_inner: Whether the last epoch had any loop inside. If not, each epoch is one step.
        is_inside: Whether a loop over steps or batches is running.
        done: How many steps that loop has finished.
        loader: The name of that loop's loader, if it has one.
        passes: How many passes over loaders have begun outside an epoch's own loops.
        saves: How often the script has called `Run.save` since the last loop ended.
        stopped: The `call` of each outermost loop that was left by `break`, by its number.
    """

    step: int = 0
    epoch: int = 0
    outer: int = 0
    call: str = ""
    first_epoch: int = 0
    inner: int = 0
    has_inner: bool = False
    is_inside: bool = False
    done: int = 0
    loader: str = ""
    passes: int = 0
    saves: int = 0
    stopped: dict[str, str] = {}


class ReplayFacts(msgspec.Struct):
    """What a resume needs to know about the code that it replays.

    Attributes:
        marks: By the name of a point in the script, the step there and a mark.
        shuffles: For each value that this epoch has shuffled, the indices that take that back.
        rewind: The small attributes that have changed since the top of this epoch.
        inputs: A digest of each array that the top of the epoch has computed for the running loop.
        modes: Whether a module is in training mode, for each one whose mode a loop has changed.
        settings: A hash of each setting that the setup code has left alone.
        assigned: The names of the data that the script has assigned after creating the `Run`.
        limits: For each condition that may have ended the last loop by `break`, the values in it
            that the loop did not change.
        has_gradients: Whether the checkpoint holds accumulated gradients.
    """

    marks: dict[str, tuple[int, Mark]] = {}
    shuffles: dict[str, Any] = {}
    rewind: Snapshot = {}
    inputs: dict[str, str] = {}
    modes: dict[str, bool] = {}
    settings: dict[str, str] = {}
    assigned: list[str] = []
    limits: dict[str, dict[str, str]] = {}
    has_gradients: bool = False


class Position:
    """The state of a run's loops.

    Attributes:
        before_break: If a `break` has ended the last loop in the middle of a pass, the `place` from
            which the script would have gone on.
        was_restored: Set by each restore, so that a running loop can follow a rollback.
        is_locked: If set, a restore leaves the position alone.
    """

    def __init__(self) -> None:
        self.counters, self.facts, self.sources = Counters(), ReplayFacts(), Sources()
        self.before_break: dict[str, Any] | None = None
        self.was_restored = self.is_locked = False

    def place(self) -> dict[str, Any]:
        """Return the counters and the loaders' states."""
        counters: dict[str, Any] = msgspec.to_builtins(self.counters)
        return counters | {"loaders": self.sources.get_state()}

    def go_to(self, place: dict[str, Any]) -> None:
        """Load a result of `place`."""
        self.counters = msgspec.convert(place, Counters)
        self.sources.set_state(place["loaders"])


class _PositionAdapter(StateAdapter):
    holds_user_arrays = False

    def get_state(self, obj: Position) -> dict[str, Any]:
        place = obj.place()
        if is_comparing.get():  # The rest may differ between two runs that train alike.
            loaders = {
                name: {key: state[key] for key in ("epoch", "index", "order")}
                for name, state in place["loaders"].items()
            }
            return {"step": place["step"], "epoch": place["epoch"], "loaders": loaders}
        # As text, the RNG states do not turn up among the checkpoint's tensors.
        facts = rng_record.to_text(msgspec.structs.asdict(obj.facts))
        return place | {"before_break": obj.before_break, "replay": facts}

    def set_state(self, obj: Position, state: dict[str, Any]) -> None:
        if not obj.is_locked:
            obj.go_to(state)
            obj.facts = msgspec.convert(rng_record.from_text(state["replay"]), ReplayFacts)
            obj.before_break, obj.was_restored = state["before_break"], True

    def scope(self, obj: Position) -> str:
        return ranks.PORTABLE  # Each loader reports by itself if it cannot change its world size.


registry.add(_PositionAdapter(), Position)
registry.stored_names[Position] = "keepstep.Run"
