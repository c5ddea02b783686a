"""Draws from random streams that `RandomState` cannot reach, as those of `tf.random.normal`."""

import contextlib

from keepstep.graph import registry
from keepstep.graph.capture import Capture
from keepstep.graph.registry import HiddenDraws
from keepstep.manifest.patterns import Patterns
from keepstep.runtime.errors import listed
from keepstep.runtime.warnings import warn

# Looking for traced functions is slow, and a run has traced its step by then.
_LOOKS = 3


class HiddenStreams:
    """Warns once of such draws, if the run tracks `RandomState` and so means to repeat its own."""

    def __init__(self, harmless: Patterns) -> None:
        self._harmless, self._looks_left = harmless, _LOOKS
        self._seedings = {name: draws.seeding() for name, draws in _frameworks().items()}
        self._marks: dict[str, object] = {}
        self._message = ""

    def look(self, capture: Capture) -> None:
        if not self._looks_left:
            return
        self._looks_left -= 1
        path = next((h.path for h in capture.holders if _is_random_state(h.adapter)), None)
        if path is None or self._harmless.covering(path):
            return
        origins = {info.origin for info in capture.arrays}
        for name, draws in _frameworks().items():
            # A graph may be too large to look into, and that must not cost a save.
            with contextlib.suppress(Exception):
                if origins & {name, "keras"} and (places := self._places(name, draws, capture)):
                    self._message, self._looks_left = _message(places, path), 0

    def _places(self, name: str, draws: HiddenDraws, capture: Capture) -> list[str]:
        """Where a framework's streams are drawn from."""
        seeding, mark = draws.seeding(), draws.eager_mark()
        is_seeded_anew = self._seedings.get(name) is not seeding
        has_drawn = self._marks.get(name, mark) != mark
        self._seedings[name], self._marks[name] = seeding, mark
        if is_seeded_anew:  # A run that seeds each step or epoch repeats its draws by itself.
            return []
        functions = draws.functions(lambda array: capture.index_of(array) is not None)
        return [*functions, "eager code"] if has_drawn else functions

    def tell(self) -> None:
        message, self._message = self._message, ""
        if message:
            warn("untracked-rng", message)


def _frameworks() -> dict[str, HiddenDraws]:
    able = list(registry.capabilities.items())
    return {name: found.hidden_draws for name, found in able if found.hidden_draws}


def _is_random_state(adapter: object) -> bool:
    return getattr(adapter, "name", None) == "RandomState"


def _message(places: list[str], path: str) -> str:
    return (
        f"This run draws from TensorFlow's own random streams, in {listed(places)}. Those cannot "
        "be saved, so a resumed run would draw other numbers. Draw from a tracked "
        "tf.random.Generator, and for tf_keras's layers call "
        "tf_keras.backend.experimental.enable_tf_random_generator() before making them. If those "
        f"draws do not matter, pass harmless={path!r} to the manager."
    )
