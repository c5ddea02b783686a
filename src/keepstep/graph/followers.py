"""Objects, such as schedulers, that keep a list with an item for each group of an optimizer."""

import weakref
from dataclasses import dataclass
from typing import Any

from keepstep.graph.adapter import OptimizerAdapter, StateAdapter
from keepstep.graph.ledger import Settled
from keepstep.graph.live import independent_copy
from keepstep.graph.registry import resolve


@dataclass
class Follower:
    """A restored follower, with its saved state and the order of groups that it now has."""

    adapter: StateAdapter
    ref: "weakref.ref[Any]"
    saved: Any = None
    order: list[int | None] | None = None

    def settled(self, optimizers: dict[str, Settled]) -> Settled | None:
        """What its optimizer has been given, if anything yet."""
        optimizer = None if self.ref() is None else self.adapter.follows(self.ref())
        known = (s for s in optimizers.values() if optimizer is not None)
        return next((settled for settled in known if settled.optimizer() is optimizer), None)

    def first_state(self, saved: Any, live: Any, optimizers: dict[str, Settled]) -> Any:
        """The state to load: the saved one, with its lists in the order of the live groups."""
        self.saved = independent_copy(saved)
        if (settled := self.settled(optimizers)) is None or not settled.groups:
            return saved
        self.order = settled.order()
        return self.adapter.regroup(saved, saved, live, self.order)

    def realign(self, optimizers: dict[str, Settled]) -> None:
        """Follow groups that were paired, or paired anew, after this object was restored."""
        settled, obj = self.settled(optimizers), self.ref()
        if settled is not None and settled.groups and settled.order() != self.order:
            self.order, live = settled.order(), self.adapter.get_state(obj)
            saved = independent_copy(self.saved)
            self.adapter.set_state(obj, self.adapter.regroup(live, saved, live, self.order))

    def put_settings_back(self, optimizers: dict[str, Settled]) -> None:
        """Undo what making it did: a new scheduler sets the rate to that of the first step."""
        if (settled := self.settled(optimizers)) is not None:
            adapter, optimizer = resolve(settled.optimizer(), "")
            if isinstance(adapter, OptimizerAdapter):
                for group, settings in settled.settings.items():
                    adapter.set_settings(optimizer, group, independent_copy(settings))
