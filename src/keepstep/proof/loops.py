"""Reading from a frame's bytecode what the loops around its current line do with variables."""

import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

_SCOPES = ("FAST", "NAME", "GLOBAL", "DEREF")
_NO_FALL_THROUGH = (
    "JUMP_FORWARD",
    "JUMP_BACKWARD",
    "RETURN_VALUE",
    "RETURN_CONST",
    "RAISE",
    "RERAISE",
)


class Loops(NamedTuple):
    """The loops around one instruction.

    Attributes:
        carried: For each variable that they use, whether an iteration reads it before it assigns
            it. Only then does its value carry over from one iteration to the next.
        iterated: The dotted names in the expressions that the `for` loops iterate over.
        entering: The variables that only later loops use, so that their values reach those loops.
        header: The names in the expression that the innermost loop iterates over.
        set_outside: The variables that the innermost loop only reads, and that each iteration of
            an outer loop assigns anew.
    """

    carried: dict[str, bool]
    iterated: frozenset[tuple[str, ...]]
    entering: frozenset[str]
    header: frozenset[str]
    set_outside: frozenset[str]


@functools.lru_cache(maxsize=256)
def around(code: CodeType, offset: int) -> Loops:
    """Describe the loops that contain the instruction at `offset`. The innermost one decides."""
    instructions = list(dis.get_instructions(code))
    ends = _loop_ends(instructions)
    carried: dict[str, bool] = {}
    headers: list[list[tuple[str, ...]]] = []
    only_read, set_outside = set[str](), set[str]()
    for start in sorted((s for s, end in ends.items() if s <= offset <= end), reverse=True):
        body = [op for op in instructions if start <= op.offset <= ends[start]]
        uses = [use for op in body for use in _uses(op)]
        first_uses = dict(reversed(uses))
        carried = first_uses | carried
        if headers:
            set_outside |= {name for name in only_read if not first_uses.get(name, True)}
        else:
            only_read = first_uses.keys() - {name for name, is_read in uses if not is_read}
        is_for = next(op for op in body if op.opname != "EXTENDED_ARG").opname == "FOR_ITER"
        before = [op for op in instructions if op.offset < start]
        headers.append(_header_names(before, body[0]) if is_for else [])
    inside, outside, last = set[str](), set[str](), max(ends.values(), default=0)
    for op in (op for op in instructions if offset < op.offset <= last):
        is_in_loop = any(offset < start <= op.offset <= end for start, end in ends.items())
        (inside if is_in_loop else outside).update(name for name, _ in _uses(op))
    return Loops(
        carried,
        frozenset(itertools.chain(*headers)),
        frozenset(inside - outside),
        frozenset(itertools.chain(*headers[0])) if headers else frozenset(),
        frozenset(set_outside),
    )


def hands_on_variables(code: CodeType, offset: int) -> bool:
    """Whether later code reads a variable that the innermost loop around `offset` assigns."""
    instructions = list(dis.get_instructions(code))
    spans = [span for span in _loop_ends(instructions).items() if span[0] <= offset <= span[1]]
    start, end = max(spans, default=(offset, offset))
    body = (use for op in instructions if start <= op.offset <= end for use in _uses(op))
    later = [use for op in instructions if op.offset > end for use in _uses(op)]
    is_read_first = dict(reversed(later))
    return any(is_read_first.get(name) for name, is_read in body if not is_read)


def _loop_ends(instructions: list[dis.Instruction]) -> dict[int, int]:
    """Map the offset at which each loop starts to the offset of the last jump back to it."""
    jumps = [op for op in instructions if "JUMP_BACKWARD" in op.opname]
    jumps = [op for op in jumps if "NO_INTERRUPT" not in op.opname]
    # Python 3.12 puts exception handlers last, and they return with the same jump as a loop's.
    normal = _reached_without_exceptions(instructions)
    starts = {op.argval for op in jumps if op.offset in normal or op.argval not in normal}
    return {op.argval: op.offset for op in jumps if op.argval in starts}


def _reached_without_exceptions(instructions: list[dis.Instruction]) -> set[int]:
    """Return the offsets of the instructions that are not part of an exception handler."""
    indices = {op.offset: index for index, op in enumerate(instructions)}
    reached, waiting = set[int](), [0]
    while waiting:
        for op in itertools.islice(instructions, waiting.pop(), None):
            if op.offset in reached:
                break
            reached.add(op.offset)
            if op.opcode in dis.hasjrel:
                waiting.append(indices[op.argval])
            if op.opname.startswith(_NO_FALL_THROUGH):
                break
    return reached


def _uses(op: dis.Instruction) -> Iterator[tuple[str, bool]]:
    """Yield each variable that an instruction uses, and whether it reads that variable."""
    if not op.opname.startswith(("LOAD", "STORE")) or "AND_CLEAR" in op.opname:
        return
    if any(scope in op.opname for scope in _SCOPES):
        # From Python 3.13 on, one instruction can do two things, as `STORE_FAST_LOAD_FAST` does.
        actions = [word for word in op.opname.split("_") if word in ("LOAD", "STORE")]
        names = op.argval if isinstance(op.argval, tuple) else (op.argval,)
        yield from ((name, action == "LOAD") for name, action in zip(names, actions, strict=False))


def _header_names(before: list[dis.Instruction], first: dis.Instruction) -> list[tuple[str, ...]]:
    """Return the dotted names that a `for` statement loads, except for the arguments of `len`."""
    header = itertools.takewhile(lambda op: _line(op) >= _line(first), reversed(before))
    names: list[tuple[str, ...]] = []
    for op in reversed(list(header)):
        if op.opname in ("LOAD_ATTR", "LOAD_METHOD") and names:
            names[-1] += (op.argval,)
        names += [(name,) for name, is_read in _uses(op) if is_read]
    return [name for prior, name in zip([(), *names], names, strict=False) if prior != ("len",)]


def _line(op: dis.Instruction) -> int:
    return (op.positions and op.positions.lineno) or 0
