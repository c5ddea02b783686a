"""What the source of a script's `for` statement says about its `break` and `return` statements."""

import ast
import functools
import itertools
import linecache
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from types import CodeType

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_ACTING = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Delete, ast.With, *_LOOPS)
_RUN_METHODS = ("epochs", "batches", "steps")
_HARMLESS_CALLS = ("len", "print", "time.time", "time.monotonic", "time.perf_counter")


class Exit(Enum):
    """How a script has left a loop before its end."""

    ERROR = auto()
    MID_STEP = auto()  # By a `break` that may have skipped a part of the step.
    BEFORE_STEP = auto()  # By a `break` at the top of the body.
    AFTER_STEP = auto()  # By a `break` at the bottom of the body.


@dataclass(frozen=True)
class Syntax:
    """One `for` statement. If its source is not available, the defaults say that nothing is known.

    Attributes:
        lines: The lines of the statement.
        exits: The kind of each line that leaves the loop.
        wrapper_exit: How the loop is left if a `zip` or an `islice` in its header ends it.
        conditions: The source of each condition that leaves it or a loop inside, with the dotted
            names that the condition reads.
        own_conditions: Those that leave this loop.
        counters: The variables in its own conditions that start as constants and are counted up.
        ends_outer_loop: Whether leaving it is followed by nothing but a check whether to leave the
            loop around it.
        hides_count: Whether it has an `enumerate` with another wrapper inside.
        passed: The dotted names in what its header passes to a `Run`'s loops.
    """

    lines: range = range(0)
    exits: dict[int, Exit] = field(default_factory=dict)
    wrapper_exit: Exit = Exit.MID_STEP
    conditions: dict[str, list[str]] = field(default_factory=dict)
    own_conditions: tuple[str, ...] = ()
    counters: tuple[str, ...] = ()
    ends_outer_loop: bool = False
    hides_count: bool = False
    passed: tuple[str, ...] = ()


@functools.lru_cache(maxsize=64)
def of_statement(code: CodeType, line: int) -> Syntax:
    """Describe the `for` statement whose header is at a line of some code."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except (SyntaxError, ValueError, RecursionError):
        return Syntax()
    for scope, block, index in _statements(tree):
        loop = block[index]
        if isinstance(loop, ast.For) and loop.lineno <= line <= (loop.iter.end_lineno or 0):
            return _describe(loop, scope, block[index + 1 :])
    return Syntax()


def _describe(loop: ast.For, scope: ast.AST, following: list[ast.stmt]) -> Syntax:
    exits = dict(_exits(loop.body))
    kinds = dict.fromkeys(exits, Exit.MID_STEP)
    kinds |= dict.fromkeys(_at_top(loop.body), Exit.BEFORE_STEP)
    kinds |= dict.fromkeys(_at_bottom(loop.body), Exit.AFTER_STEP)
    inside = [node for node in ast.walk(loop) if isinstance(node, ast.For)]
    tests = [test for one in inside for _, test in _exits(one.body) if test is not None]
    own_tests = [test for test in exits.values() if test is not None]
    header, (wrapper, wrapper_exit) = loop.iter, _wrapper(loop.iter)
    tests, own_tests = tests + wrapper, own_tests + wrapper
    return Syntax(
        range(loop.lineno, (loop.end_lineno or 0) + 1),
        {node.lineno: kind for node, kind in kinds.items()},
        wrapper_exit,
        {ast.unparse(test): _dotted_names(test) for test in tests},
        tuple(map(ast.unparse, own_tests)),
        tuple(sorted(_counters(loop, scope) & {n for t in own_tests for n in _dotted_names(t)})),
        all(isinstance(node, ast.Return) for node in exits) or _leaves_next(following),
        isinstance(header, ast.Call)
        and ast.unparse(header.func) == "enumerate"
        and not any(map(_is_run_loop, header.args[:1])),
        tuple(
            name for call in filter(_is_run_loop, ast.walk(header)) for name in _dotted_names(call)
        ),
    )


def _statements(
    node: ast.AST, scope: ast.AST | None = None
) -> Iterator[tuple[ast.AST, list[ast.stmt], int]]:
    """Yield each statement's function or module, its block, and its index in that block."""
    scope = node if scope is None or isinstance(node, _SCOPES) else scope
    for _, block in ast.iter_fields(node):
        for index, child in enumerate(block if isinstance(block, list) else ()):
            if isinstance(child, ast.stmt):
                yield scope, block, index
            if isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case):
                yield from _statements(child, scope)


def _exits(
    block: Iterable[ast.AST], test: ast.expr | None = None, *, breaks: bool = True
) -> Iterator[tuple[ast.stmt, ast.expr | None]]:
    """Yield the statements that leave a loop with this body, each with its nearest condition."""
    for node in block:
        if isinstance(node, ast.Return) or (breaks and isinstance(node, ast.Break)):
            yield node, test
        elif isinstance(node, _LOOPS):
            yield from _exits(node.body, test, breaks=False)
            yield from _exits(node.orelse, test, breaks=breaks)
        elif not isinstance(node, (ast.expr, *_SCOPES)):
            inside = ast.iter_child_nodes(node)
            yield from _exits(
                inside, node.test if isinstance(node, ast.If) else test, breaks=breaks
            )


def _at_bottom(block: list[ast.stmt]) -> list[ast.stmt]:
    """Return the statements that leave a loop with this body when it has nothing left to do."""
    found: list[ast.stmt] = []
    for node in reversed(block):
        is_plain_if = isinstance(node, ast.If) and not node.orelse
        if isinstance(node, ast.Break | ast.Return):
            found.append(node)
        elif isinstance(node, ast.With | ast.If) and (is_plain_if or isinstance(node, ast.With)):
            found += _at_bottom(node.body)
        if not (is_plain_if and _does_nothing(node)):
            break
    return found


def _at_top(block: list[ast.stmt]) -> list[ast.stmt]:
    """Return the statements that leave a loop with this body before it has done anything."""
    found = []
    for node in block:
        if not (isinstance(node, ast.If) and not node.orelse and _does_nothing(node)):
            break
        found += _at_bottom(node.body)
    return found


def _wrapper(header: ast.expr) -> tuple[list[ast.expr], Exit]:
    """Return the call in a header that can end a `Run`'s loop, if any, and how it would do so."""
    for call in (node for node in ast.walk(header) if isinstance(node, ast.Call) and node.args):
        name = ast.unparse(call.func).removeprefix("itertools.")
        if name in ("zip", "islice") and _is_run_loop(call.args[0]):
            # A `zip` has fetched this loop's next item when a later iterable turns out to be empty.
            return [call], Exit.BEFORE_STEP if name == "zip" else Exit.AFTER_STEP
        if name == "zip" and [*filter(_is_run_loop, call.args)] == call.args[-1:]:
            return [call], Exit.AFTER_STEP
    return [], Exit.MID_STEP


def _leaves_next(block: list[ast.stmt]) -> bool:
    """Whether some statements may leave their loop before they have done anything."""
    idle = itertools.takewhile(_does_nothing, block)
    return any(_exits(idle))


def _does_nothing(node: ast.stmt) -> bool:
    """Whether a statement at most prints, sets flags and leaves."""
    for part in ast.walk(node):
        if isinstance(part, ast.Call) and ast.unparse(part.func) not in _HARMLESS_CALLS:
            return False
        is_flag = isinstance(part, ast.Assign) and isinstance(part.value, ast.Constant)
        if isinstance(part, _ACTING) and not is_flag:
            return False
    return True


def _counters(loop: ast.For, scope: ast.AST) -> set[str]:
    """Return the variables that a loop adds to, and that are otherwise only set to constants."""
    added_to = [node.target for node in ast.walk(loop) if isinstance(node, ast.AugAssign)]
    counters = {target.id for target in added_to if isinstance(target, ast.Name)}
    for node in ast.walk(scope):
        if isinstance(node, ast.Assign):
            pairs = [(node.targets[0], node.value)]
            if isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple):
                pairs = list(zip(node.targets[0].elts, node.value.elts, strict=False))
            for names, given in pairs:
                counters -= set() if isinstance(given, ast.Constant) else {*_dotted_names(names)}
    return counters


def _dotted_names(expression: ast.AST) -> list[str]:
    """Return the variables in an expression, with their attributes and constant keys, as `a.b`."""
    if isinstance(expression, ast.Name):
        return [expression.id]
    if isinstance(expression, ast.Attribute):
        return [f"{name}.{expression.attr}" for name in _dotted_names(expression.value)]
    if isinstance(expression, ast.Subscript) and isinstance(expression.slice, ast.Constant):
        return [f"{name}.{expression.slice.value!s}" for name in _dotted_names(expression.value)]
    return [name for child in ast.iter_child_nodes(expression) for name in _dotted_names(child)]


def _is_run_loop(node: ast.AST) -> bool:
    """Whether an expression calls one of a `Run`'s loops, or a `zip` of those."""
    if not isinstance(node, ast.Call):
        return False
    if isinstance(node.func, ast.Name) and node.func.id == "zip":
        return all(map(_is_run_loop, node.args))
    return isinstance(node.func, ast.Attribute) and node.func.attr in _RUN_METHODS
