"""What the script does around a loop, read from its frames and from the objects that hold the loop.

Python tells an iterator none of this. These are facts about CPython, which the tests pin.
"""

import dis
import gc
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from types import FrameType

from keepstep.checks.untracked_state import expressions
from keepstep.graph.introspection import attributes_of, is_installed_class
from keepstep.proof import loops, variables

# The instructions that drop the iterator of a `for` statement, and that cannot raise.
_DROPPING = ("POP_TOP", "POP_ITER", "END_FOR")
# The instructions at which a generator is while it is being closed.
_SUSPENDED = ("YIELD_VALUE", "RESUME", "CLEANUP_THROW")
_MOST_ITEMS, _DEPTH = 32, 2


def current_instruction() -> object:
    """Return a key for the instruction that is fetching an item, such as a `for` statement's."""
    frame = _script_frame()
    return frame and (frame.f_code, frame.f_lasti)


def has_left_without_error(fetching: object) -> bool:
    """While a loop's generator is being closed, return whether no exception is the cause.

    That is so after `break` and `return`, and if a wrapper such as `zip` has ended the loop.
    `fetching` is what `current_instruction` returned when the loop began.
    """
    frame = _frame_above(lambda frame: _instruction(frame) in _SUSPENDED)
    if frame is None:
        return False
    has_ended = (frame.f_code, frame.f_lasti) == fetching and _instruction(frame) == "FOR_ITER"
    return has_ended or _instruction(frame) in _DROPPING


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
    if "enumerate" in header and not counters:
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
