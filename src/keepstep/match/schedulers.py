"""Keeps a scheduler's per-group lists, such as `base_lrs`, in the order of the live groups."""

import weakref
from dataclasses import dataclass

from keepstep.graph.adapter import OptimizerAdapter, Scheduler
from keepstep.graph.copies import independent_copy
from keepstep.graph.registry import resolve
from keepstep.match.ledger import OptimizerPairing


@dataclass
class SchedulerState:
    """A restored scheduler and its saved state.

    `order` has the saved position of each live group, as the scheduler's lists are now arranged.
    """

    adapter: Scheduler
    ref: "weakref.ref[object]"
    saved: object = None
    order: list[int | None] | None = None

    def pairing(self, optimizers: dict[str, OptimizerPairing]) -> OptimizerPairing | None:
        """Return how the scheduler's optimizer was paired with the saved one, if it was."""
        optimizer = None if self.ref() is None else self.adapter.optimizer_of(self.ref())
        known = (s for s in optimizers.values() if optimizer is not None)
        return next((pairing for pairing in known if pairing.optimizer() is optimizer), None)

    def first_state(
        self, saved: object, live: object, optimizers: dict[str, OptimizerPairing]
    ) -> object:
        """Remember the saved state, and return it with its lists in the live groups' order."""
        self.saved = independent_copy(saved)
        if (pairing := self.pairing(optimizers)) is None or not pairing.groups:
            return saved
        self.order = pairing.order()
        return self.adapter.regroup(saved, saved, live, self.order)

    def realign(self, optimizers: dict[str, OptimizerPairing]) -> None:
        """Reorder the scheduler's lists if the pairing of its optimizer's groups changed."""
        pairing, obj = self.pairing(optimizers), self.ref()
        if pairing is not None and pairing.groups and pairing.order() != self.order:
            self.order, live = pairing.order(), self.adapter.get_state(obj)
            saved = independent_copy(self.saved)
            self.adapter.set_state(obj, self.adapter.regroup(live, saved, live, self.order))

    def reapply_settings(self, optimizers: dict[str, OptimizerPairing]) -> None:
        """Restore the optimizer's settings again, after a new scheduler has reset them."""
        if (pairing := self.pairing(optimizers)) is not None:
            adapter, optimizer = resolve(pairing.optimizer(), "")
            if isinstance(adapter, OptimizerAdapter):
                for group, settings in pairing.settings.items():
                    adapter.set_settings(optimizer, group, independent_copy(settings))
