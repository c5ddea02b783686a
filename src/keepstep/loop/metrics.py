"""What `Run.log` does with metrics: it passes them to the history, and to the next save."""

import time
from collections.abc import Mapping
from math import prod

from keepstep import job
from keepstep.graph import registry
from keepstep.graph.adapter import ArrayAdapter
from keepstep.policies import Best, Saved
from keepstep.run.arguments import metric_values
from keepstep.run.retention import as_saved
from keepstep.run.state import RunState


class Metrics:
    """The metrics of one run.

    Attributes:
        current: The metrics of the latest step, which describe the weights as they are now.
    """

    def __init__(self, run: RunState) -> None:
        self._run = run
        self._best = [p for p in run.tiers.local.retention.policies if isinstance(p, Best)]
        self.current: dict[str, object] = {}
        self._step = -1
        self._previous: Mapping[str, object] = {}
        self._saved: list[Saved] | None = None

    def log(self, step: int, metrics: Mapping[str, object]) -> None:
        """Record some metrics of a step."""
        held = {name: _held(name, value) for name, value in metrics.items()}
        self.go_to(step)
        self.current.update(held)
        self._run.timeline.record_metrics(step, held)

    def go_to(self, step: int) -> None:
        """Forget the metrics of any other step."""
        if step != self._step:
            self._previous = self.current if step == self._step + 1 else {}
            self._step, self.current = step, {}

    def forget(self) -> None:
        """Start from scratch, since a restore has changed the weights."""
        self._step, self._previous, self.current, self._saved = -1, {}, {}, None

    def has_new_best(self, *, ends_epoch: bool) -> bool:
        """Whether a `Best` policy would keep a save of this step. All ranks must call this.

        A metric that is logged at every step is judged only at the end of an epoch. Otherwise each
        step would wait for the device, and most early steps would save.
        """
        if not self._best:
            return False
        options = self._run.tiers.options
        judged = [
            policy
            for policy in self._best
            if policy.metric in self.current and (ends_epoch or policy.metric not in self._previous)
        ]
        is_best = bool(judged) and self._run.tiers.is_first_rank and self._beats_saved(judged)
        return job.on_any_rank(options, "comparing metrics", is_best)

    def record_save(self) -> None:
        """Record that the current step has been saved, and keep only the saves that are best."""
        if self._best and self._run.tiers.is_first_rank:
            saved = self._with_current()
            kept = {index for policy in self._best for index in policy.spare(saved)}
            self._saved = [one for index, one in enumerate(saved) if index in kept]

    def _beats_saved(self, policies: list[Best]) -> bool:
        saved = self._with_current()
        return any(len(saved) - 1 in policy.spare(saved) for policy in policies)

    def _with_current(self) -> list[Saved]:
        if self._saved is None:
            own = self._run.own_part(self._run.tiers.listing()).valid
            self._saved = list(map(as_saved, own))
        return [*self._saved, Saved(self._step, time.time(), metric_values(self.current))]


def _held(name: str, value: object) -> object:
    """Return a metric as a float, or as an array that nobody changes if reading it would wait."""
    adapter = registry.adapter_for_class(type(value))
    if isinstance(adapter, ArrayAdapter):
        adapter, array = adapter.resolve(value)
        if isinstance(adapter, ArrayAdapter) and prod(getattr(array, "shape", (0,))) == 1:
            if adapter.immutable:
                return array
            if not adapter.on_host(array):
                return adapter.clone(array)
    return metric_values({name: value})[name]
