"""The check for draws from RNGs whose state cannot be saved, as in `tf.random.normal`."""

import contextlib

from keepstep.checks.base import Check
from keepstep.graph import readonly
from keepstep.graph.readonly import HiddenDraws, ReadOnlyCapture
from keepstep.runtime.errors import listed
from keepstep.runtime.warnings import DeferredWarning, current_scope

# Searching for traced functions is slow, and a run has traced its step after this many saves.
_SAVES_TO_INSPECT = 3


class UntrackedRngCheck(Check):
    """Warns once if a run draws from an RNG whose state cannot be saved."""

    per_manager = True

    def __init__(self) -> None:
        self._saves_left = _SAVES_TO_INSPECT
        self._seedings = {name: draws.seeding() for name, draws in readonly.hidden_draws().items()}
        self._eager_states: dict[str, object] = {}
        self._warning: DeferredWarning | None = None

    def inspect(self, capture: ReadOnlyCapture) -> None:
        if not self._saves_left:
            return
        self._saves_left -= 1
        path = capture.random_state_path() or "rng"
        # The search is slow, so it is skipped if its warning would be dropped.
        if current_scope().is_harmless("untracked-rng", path):
            return
        origins = capture.array_origins()
        for name, draws in readonly.hidden_draws().items():
            # A traced graph may be too large to inspect, and that must not fail the save.
            with contextlib.suppress(Exception):
                if origins & {name, "keras"} and (sites := self._draw_sites(name, draws, capture)):
                    message, self._saves_left = _message(sites, path), 0
                    self._warning = DeferredWarning("untracked-rng", message, paths=[path])

    def report(self) -> None:
        warning, self._warning = self._warning, None
        if warning is not None:
            warning.issue()

    def _draw_sites(self, name: str, draws: HiddenDraws, capture: ReadOnlyCapture) -> list[str]:
        """Return the places that draw from the RNGs of the framework `name`, for the warning.

        They are the names of traced functions, plus "eager code" if that has drawn since the last
        save. The result is empty if the RNGs have been seeded again since then.
        """
        seeding, eager_state = draws.seeding(), draws.eager_mark()
        was_reseeded = self._seedings.get(name) is not seeding
        has_drawn = self._eager_states.get(name, eager_state) != eager_state
        self._seedings[name], self._eager_states[name] = seeding, eager_state
        if was_reseeded:  # A run that seeds each step or epoch repeats its draws without help.
            return []
        functions = draws.functions(lambda array: capture.index_of(array) is not None)
        return [*functions, "eager code"] if has_drawn else functions


def _message(sites: list[str], path: str) -> str:
    return (
        f"This run draws from TensorFlow's own random streams, in {listed(sites)}. Their state "
        "cannot be saved, so a resumed run would draw different numbers. Draw from a tracked "
        "tf.random.Generator, and for tf_keras's layers call "
        "tf_keras.backend.experimental.enable_tf_random_generator() before creating them. If those "
        f"draws do not matter, pass harmless={path!r} to the manager."
    )
