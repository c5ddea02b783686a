"""What the script does around a loop, read from its frames and from the objects that hold the loop.

Python tells an iterator none of this. These are facts about CPython, which the tests pin.
"""

import dis
import gc
import inspect
import itertools
import sys
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator
from types import FrameType

from keepstep.checks.untracked_state import expressions
from keepstep.graph import readonly, sample
from keepstep.graph.introspection import attributes_of, is_installed_class, locals_of
from keepstep.loop import syntax
from keepstep.loop.syntax import Exit, Syntax
from keepstep.proof import loops, variables
from keepstep.proof.untracked_objects import digest_of

# The instructions that drop the iterator of a `for` statement, and that cannot raise.
_DROPPING = ("POP_TOP", "POP_ITER", "END_FOR")
# The instructions at which a generator is while it is being closed.
_SUSPENDED = ("YIELD_VALUE", "RESUME", "CLEANUP_THROW")
_MOST_ITEMS, _DEPTH = 32, 2


class Statement:
    """The statement of the script that runs a loop. Create it when the first item is fetched.

    Attributes:
        syntax: What its source says, if it is a `for` statement.
    """

    def __init__(self) -> None:
        frame = _script_frame()
        self._code = frame.f_code if frame else None
        self._offset, self._line = (frame.f_lasti, frame.f_lineno) if frame else (0, 0)
        self.syntax = syntax.of_statement(self._code, self._line) if self._code else Syntax()

    def how_left(self) -> Exit | None:
        """While the loop's generator is being closed, return why.

        The result is `None` if the script left the loop earlier, and has kept its iterator in a
        variable until now.
        """
        frame = _frame_above(lambda frame: _instruction(frame) in _SUSPENDED)
        if frame is None:
            return Exit.ERROR
        instruction = _instruction(frame)
        if frame.f_code is not self._code:  # The loop is in a generator of the script's.
            return Exit.MID_STEP if instruction in _DROPPING else Exit.ERROR
        if instruction in _DROPPING:
            usual = self.syntax.wrapper_exit if frame.f_lineno == self._line else Exit.MID_STEP
            return self.syntax.exits.get(frame.f_lineno, usual)
        if instruction == "FOR_ITER" and frame.f_lasti == self._offset:
            return self.syntax.wrapper_exit
        return None if instruction.startswith(("STORE_", "DELETE_")) else Exit.ERROR

    def how_left_earlier(self) -> Exit:
        """Return how the script must have left a loop whose iterator it has kept."""
        kinds = set(self.syntax.exits.values())
        if self._frame() is None:
            return Exit.ERROR
        return kinds.pop() if len(kinds) == 1 else Exit.MID_STEP

    def is_left(self) -> bool:
        """Whether the script is known to be outside the statement."""
        frame, lines = self._frame(), self.syntax.lines
        return bool(lines) and frame is not None and frame.f_lineno not in lines

    def values(self) -> dict[str, str]:
        """Return the numbers and flags that the conditions for leaving the loop read, as text."""
        found = self._look_up({name for read in self.syntax.conditions.values() for name in read})
        return {
            name: repr(value)
            for name, value in found.items()
            if value is None or isinstance(value, int | float)
        }

    def passed(self) -> list[object]:
        """Return the objects that the header passes to the `Run`, even inside a wrapper."""
        return list(self._look_up(self.syntax.passed).values())

    def inputs(self) -> dict[str, str]:
        """Return a digest of each array or model that an outer loop assigns and this one reads."""
        names = loops.around(self._code, self._offset).set_outside if self._code else ()
        found = {
            name: value
            for name, value in self._look_up(names).items()
            if readonly.is_module(type(value)) or variables.holds_arrays(value)
        }
        samples = sample.take_each(found, None) if found else {}
        return {name: digest_of(one.leaves()) for name, one in samples.items()}

    def _look_up(self, names: Collection[str]) -> dict[str, object]:
        """Return the value of each dotted name in the statement's frame, or else `...`."""
        frame, found = self._frame() if names else None, {}
        scope = ChainMap(locals_of(frame), frame.f_globals) if frame else {}
        for name in names:
            value: object = scope
            for part in name.split("."):
                parts = value if isinstance(value, dict | ChainMap) else attributes_of(value)
                value = parts.get(part, ...)
            found[name] = value
        return found

    def _frame(self) -> FrameType | None:
        return _frame_above(lambda frame: frame.f_code is not self._code)


def hands_on_variables() -> bool:
    """Whether the code after the calling `for` statement reads a variable that its body assigns."""
    frame = _script_frame()
    return frame is not None and loops.hands_on_variables(frame.f_code, frame.f_lasti)


def iterables() -> Iterator[tuple[str, object]]:
    """Yield the iterables in and just below the script's variables, each with an expression."""
    level = sorted(((one.name, one.value) for one in variables.of_script()), key=lambda p: p[0])
    for depth in range(_DEPTH + 1):
        for name, value in level:
            if hasattr(type(value), "__iter__") and not hasattr(type(value), "shape"):
                yield name, value
        level = [part for pair in level for part in _parts(*pair)] if depth < _DEPTH else []


def wrappers_around(
    iterator: object, is_own: Callable[[object], bool]
) -> tuple[list[Iterator[object]], list[str]]:
    """Find the wrappers that count an iterator's items. This searches the whole heap.

    Args:
        is_own: Whether another iterator resumes by itself, so that a `zip` may have it.

    Returns:
        Each `enumerate` that can be advanced from within the iterator's `__next__`, and the names
        of the wrappers that cannot.
    """
    holders, others = gc.get_referrers(iterator), []
    # A `zip` keeps its iterators in a tuple.
    for zipped in [holder for holder in holders if type(holder) is tuple and len(holder) > 1]:
        if zips := [holder for holder in gc.get_referrers(zipped) if type(holder) is zip]:
            if all(map(is_own, zipped)):
                holders += gc.get_referrers(*zips)
            else:
                others.append("zip")
    counters: list[Iterator[object]] = [holder for holder in holders if type(holder) is enumerate]
    # Behind a generator, such as tqdm's, only the `for` statement shows a wrapper.
    frame = _script_frame()
    header = loops.around(frame.f_code, frame.f_lasti).header if frame else ()
    if "enumerate" in header and not counters and "enumerate" not in Statement().syntax.passed:
        others.append("enumerate")
    if any(type(holder) is itertools.islice for holder in holders):
        others.append("islice")
    return counters, others


def _script_frame() -> FrameType | None:
    """Return the frame with the `for` statement, above keepstep's and those of any wrappers."""
    return _frame_above(lambda frame: bool(frame.f_code.co_flags & inspect.CO_GENERATOR))


def _frame_above(is_wrapper: Callable[[FrameType], bool]) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and (frame.f_globals.get("__package__") == __package__ or is_wrapper(frame)):
        frame = frame.f_back
    return frame


def _instruction(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def _parts(name: str, value: object) -> list[tuple[str, object]]:
    if type(value) in (dict, list, tuple):
        assert isinstance(value, dict | list | tuple)
        items = value.items() if isinstance(value, dict) else enumerate(value)
        keyed = [(key, item) for key, item in items] if len(value) <= _MOST_ITEMS else []
        return [(expressions.item(name, key), v) for key, v in keyed if type(key) in (str, int)]
    if is_installed_class(type(value)):
        return []
    return [(f"{name}.{key}", item) for key, item in attributes_of(value).items()]
