"""`Observer`: taking the records in `records.py` from live objects and the script's variables."""

import contextlib
import time
from collections.abc import Callable

import xxhash
from msgspec import structs

from keepstep import job
from keepstep.checkpoint import global_rngs
from keepstep.checks.untracked_gradients import UntrackedGradientsCheck
from keepstep.checks.untracked_state.check import UnsavedAttribute, UntrackedStateCheck
from keepstep.graph import registry, sample
from keepstep.graph.adapter import ArrayAdapter
from keepstep.graph.digest import digest
from keepstep.graph.readonly import ReadOnlyCapture
from keepstep.manifest.patterns import Patterns
from keepstep.options import CheckpointOptions
from keepstep.proof.records import AfterRestore, Probe, Unsaved
from keepstep.proof.untracked_objects import UntrackedObjectsCheck
from keepstep.runtime.warnings import WarningScope

_MOST_ATTRIBUTES, _ALL_ATTRIBUTES = 200, 100_000
_GRADIENTS = Unsaved(
    key="gradients",
    name="The sum of gradients",
    kind="object",
    what="accumulated since the last optimizer step",
    digest="",
    advice="Add gradients=keepstep.Gradients(model) to the Checkpoint.",
    changes=True,
    matters=True,
)


class Observer:
    """Reads one run's state.

    Args:
        root: Returns the tracked objects.
        warnings: The scope whose `harmless=` applies.
        options: The options of the run's saves.

    Attributes:
        ignored: The paths that a trainer's integration does not keep up to date between saves.
        advice: Returns the code that saves something, or `""` if it is never a cause.
        variables: The check that follows the script's variables. Each save must run it.
        attributes: The check that follows unsaved attributes. Each save must run it too.
        gradients: The check for unsaved gradients, if the saves run one.
    """

    def __init__(
        self, root: Callable[[], object], warnings: WarningScope, options: CheckpointOptions | None
    ) -> None:
        self.root, self.warnings, self.options = root, warnings, options
        self.ignored = Patterns()
        self.advice: Callable[[Unsaved], str] = lambda one: one.advice
        # A `state_dict` may run a collective, so all ranks must call it, however slow it is.
        self._slow: set[str] | None = set() if job.all_ranks(options).size == 1 else None
        self.variables = UntrackedObjectsCheck(warnings, self._slow)
        self.attributes = UntrackedStateCheck(warnings)
        self.gradients: UntrackedGradientsCheck | None = None

    def is_ignored(self, path: str) -> bool:
        """Whether a difference at a path does not count."""
        is_harmless = self.warnings.is_harmless("resume-differs", path)
        return bool(self.ignored.covering(path)) or (
            is_harmless and not self.warnings.is_harmless("resume-differs")
        )

    def probe(self, step: int | None, *, saves: bool) -> Probe:
        """Sample the tracked objects and the global RNGs. The caller sets the `position`."""
        if sample.is_comparing.get():  # A `state_dict` that saves would be called without end.
            raise RuntimeError("a save was requested in the middle of a probe")
        digests = {name: _rng_digest(state) for name, state in global_rngs.live_states().items()}
        return Probe(0, step, time.time(), sample.take(self.root(), self._slow), digests, saves)

    def complete_probe(self, step: int | None, *, saves: bool) -> Probe:
        """Return a probe that also covers every bit of every tracked value, and each variable."""
        probe = self.probe(step, saves=saves)
        opaque = Patterns([path for path in probe.sample.opaque if path])
        with sample.comparing():
            found = digest(self.root())
        probe.digests = {
            path: text
            for path, text in found.items()
            if not (opaque.covering(path) or self.is_ignored(path))
        }
        probe.variables = self.variables.digests()
        return probe

    def unsaved(self) -> list[Unsaved]:
        """After a save, return the variables and attributes that it lacks."""
        attributes = map(_as_unsaved, self.attributes.unsaved(_MOST_ATTRIBUTES))
        gradients = [_GRADIENTS] if self.gradients and self.gradients.has_found else []
        found = [*gradients, *self.variables.unsaved, *(one for one in attributes if one.digest)]
        return [structs.replace(one, advice=text) for one in found if (text := self.advice(one))]

    def after_restore(self) -> AfterRestore:
        """Read the state that a restore has just left."""
        digests, check = self.variables.digests(), UntrackedStateCheck(self.warnings)
        # An object may not be ready for a save yet, as a model that has not been built is not.
        with contextlib.suppress(Exception), sample.comparing():
            check.inspect_all(ReadOnlyCapture.of(self.root()))
            digests |= {one.path: one.digest for one in check.unsaved(_ALL_ATTRIBUTES)}
        return AfterRestore(
            sample.take(self.root(), self._slow), digests, self.variables.entering_loop()
        )


def _rng_digest(state: object) -> str:
    """Return a digest of an RNG's state. For plain data, this is much faster than a sample."""
    if isinstance(state, dict | list | tuple):
        parts = state.values() if isinstance(state, dict) else state
        return xxhash.xxh3_64_hexdigest(" ".join(map(_rng_digest, parts)).encode())
    if state is None or isinstance(state, int | float | str):
        return repr(state)
    adapter = registry.adapter_for_class(type(state))
    if isinstance(adapter, ArrayAdapter) and (memory := adapter.view(state).memory) is not None:
        return xxhash.xxh3_64_hexdigest(memory)
    return xxhash.xxh3_64_hexdigest(repr(sample.take(state).leaves()).encode())


def _as_unsaved(attribute: UnsavedAttribute) -> Unsaved:
    path, owner, name, text, has_changed, is_state = attribute
    advice, what = f'Track keepstep.Attributes({owner}, "{name}") too.', f"at {path}"
    changes = has_changed or None
    return Unsaved(path, f"{owner}.{name}", "attribute", what, text, advice, changes, is_state)
