"""`Position`: where a script is in its loops. A `Run` tracks it under the name `loop`."""

from typing import Any

import msgspec

from keepstep.graph import registry
from keepstep.graph.adapter import StateAdapter
from keepstep.graph.sample import is_comparing
from keepstep.loop.marks import Mark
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
        inner: How many loops have ended within the current epoch.
        has_inner: Whether the last epoch had any loop inside. If not, each epoch is one step.
        done: How many steps the current loop over steps or batches has finished. It is 0 between
            two such loops.
        loader: The name of that loop's loader, if it has one.
        passes: How many passes over loaders have begun outside an epoch's own loops.
        saves: How often the script has called `Run.save` since the last loop ended.
        stopped: The `call` of each outermost loop that was left by `break`, by its number.
    """

    step: int = 0
    epoch: int = 0
    outer: int = 0
    call: str = ""
    inner: int = 0
    has_inner: bool = False
    done: int = 0
    loader: str = ""
    passes: int = 0
    saves: int = 0
    stopped: dict[str, str] = {}


class ReplayFacts(msgspec.Struct):
    """What a resume needs to know about the code that it replays.

    Attributes:
        marks: By the name of a point in the script, the step there and a mark.
        settings: A hash of each setting that the setup code has left alone.
        assigned: The names of the data that the script has assigned after creating the `Run`.
        has_gradients: Whether the checkpoint holds accumulated gradients.
    """

    marks: dict[str, tuple[int, Mark]] = {}
    settings: dict[str, str] = {}
    assigned: list[str] = []
    has_gradients: bool = False


class Position:
    """The state of a run's loops.

    Attributes:
        was_restored: Set by each restore, so that a running loop can follow a rollback.
        is_locked: If set, a restore leaves the position alone.
    """

    def __init__(self) -> None:
        self.counters, self.facts, self.sources = Counters(), ReplayFacts(), Sources()
        self.was_restored = self.is_locked = False


class _PositionAdapter(StateAdapter):
    holds_user_arrays = False

    def get_state(self, obj: Position) -> dict[str, Any]:
        counters, loaders = obj.counters, obj.sources.get_state()
        if is_comparing.get():  # The rest may differ between two runs that train alike.
            compared = {
                name: {key: state[key] for key in ("epoch", "index", "order")}
                for name, state in loaders.items()
            }
            return {"step": counters.step, "epoch": counters.epoch, "loaders": compared}
        # As text, the RNG states do not turn up among the checkpoint's tensors.
        facts = rng_record.to_text(msgspec.structs.asdict(obj.facts))
        return msgspec.to_builtins(counters) | {"loaders": loaders, "replay": facts}  # type: ignore[no-any-return]

    def set_state(self, obj: Position, state: dict[str, Any]) -> None:
        if not obj.is_locked:
            obj.counters = msgspec.convert(state, Counters)
            obj.facts = msgspec.convert(rng_record.from_text(state["replay"]), ReplayFacts)
            obj.sources.set_state(state["loaders"])
            obj.was_restored = True

    def scope(self, obj: Position) -> str:
        return ranks.PORTABLE  # Each loader reports by itself if it cannot change its world size.


registry.add(_PositionAdapter(), Position)
registry.stored_names[Position] = "keepstep.Run"
