"""Which attributes an object's `state_dict` reads, found from its bytecode without calling it.

A *chain* is the names in an expression: `self.stats.mean` is `("stats", "mean")`. The empty chain
means that the object is passed on whole, as in `vars(self)`, so any attribute may be read.
"""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from keepstep.checks.untracked_state.library_attributes import is_framework_base
from keepstep.graph import readonly
from keepstep.graph.introspection import attributes_of, package_of

Chain = tuple[str, ...]
Reads = frozenset[Chain]

NOTHING: Reads = frozenset()
EVERYTHING: Reads = frozenset({()})
STATE_METHODS = ("state_dict", "get_state", "get_extra_state", "_save_to_state_dict", "serialize")
# These functions take an object without returning the values of its attributes.
_READ_NO_VALUES = frozenset({"hasattr", "id", "isinstance", "super", "type"})
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")


def of_state(cls: type) -> Reads:
    """The chains that are read to save an instance, by the user's adapter or else by its class."""
    adapter: type = readonly.adapter_class(cls)
    return _of_state(cls, adapter)


def includes(reads: Reads, name: str) -> bool:
    """Whether any of the chains reads the attribute `name`."""
    return any(not chain or chain[0] == name for chain in reads)


def below(reads: Reads, name: str) -> Reads:
    """The rest of each chain that goes through the attribute `name`."""
    return frozenset(chain[1:] for chain in reads if not chain or chain[0] == name)


def method_reads(obj: object, method: str, names: Iterable[str]) -> bool:
    """Whether a method of `obj` reads the value to which a sequence of attribute names leads."""
    reads: Reads = frozenset({(method,)})
    for name in names:
        cls: type = type(obj)
        reads = below(followed(cls, reads), name)
        obj = (attributes_of(obj) | dict(readonly.members(obj))).get(name)
    return bool(reads)


@functools.lru_cache(maxsize=4096)
def followed(cls: type, reads: Reads) -> Reads:
    """Add the chains of the methods and properties of `cls` that the given chains start with."""
    found: set[Chain] = set()
    queue, seen = list(reads), set()
    while queue:
        found.add(chain := queue.pop())
        if chain and chain[0] not in seen:
            seen.add(chain[0])
            queue += _of_member(cls, chain[0])
    return frozenset(found)


@functools.lru_cache(maxsize=4096)
def _of_state(cls: type, adapter: type) -> Reads:
    if package_of(adapter) != "keepstep":
        method = getattr(adapter, "get_state", None) or getattr(adapter, "children", None)
        return followed(cls, frozenset(_of_function(cls, method, position=1)))
    chains = (chain for name in STATE_METHODS for chain in _of_member(cls, name))
    return followed(cls, frozenset(chains))


def _of_member(cls: type, name: str) -> Iterator[Chain]:
    """The chains that are read by using the attribute `name`, if the class has code for it."""
    for base in cls.__mro__:
        member: Any = vars(base).get(name)
        if name == "__dict__":
            yield ()
        if member is None or name == "__class__" or is_framework_base(base):
            continue
        if isinstance(member, property | functools.cached_property):
            member = member.fget if isinstance(member, property) else member.func
        is_code = hasattr(type(member), "__get__") and not inspect.ismemberdescriptor(member)
        if not is_code or isinstance(member, staticmethod | classmethod):
            return
        yield from _of_function(cls, member)
        code = getattr(inspect.unwrap(member), "__code__", None)
        if name not in getattr(code, "co_names", ()):
            return  # It does not call the method that it overrides.


def _of_function(cls: type, function: object, position: int = 0) -> Iterable[Chain]:
    """The chains that a function reads from its argument at `position`, an instance of `cls`."""
    function = inspect.unwrap(function) if callable(function) else function
    if not isinstance(function, FunctionType) or function.__code__.co_argcount <= position:
        return EVERYTHING
    return _of_code(cls, function.__code__, function.__code__.co_varnames[position])


def _of_code(cls: type, code: CodeType, variable: str) -> Iterator[Chain]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and variable in inner.co_freevars:
            yield from _of_code(cls, inner, variable)
    ops = list(_operations(code))
    is_cell = variable in (*code.co_cellvars, *code.co_freevars)
    for index, op in enumerate(ops):
        if op != ("LOAD_DEREF" if is_cell else "LOAD_FAST", variable):
            continue
        loads = itertools.takewhile(lambda op: op[0] in _LOADS_ATTRIBUTE, ops[index + 1 :])
        chain = tuple(str(name) for _, name in loads)
        next_op, argument = ops[index + 1 + len(chain)]
        previous_op, callee = ops[index - 1]
        if next_op in ("STORE_ATTR", "LOAD_SUPER_ATTR") or next_op.endswith("_NONE"):
            continue  # It assigns an attribute, calls a base class, or only compares with `None`.
        if chain:
            yield chain
        elif callee == "getattr" and next_op == "LOAD_CONST":
            yield (str(argument),)
        elif previous_op in _LOADS_ATTRIBUTE and callee in STATE_METHODS:
            yield (str(callee),)  # As in `Base.state_dict(self)`.
        elif callee not in _READ_NO_VALUES and ops[index - 2][1] != "super":
            yield ()


def _operations(code: CodeType) -> Iterator[tuple[str, object]]:
    """Each instruction's name and argument, without the differences between Python's versions."""
    for op in dis.get_instructions(code):
        if "LOAD_FAST" in op.opname and op.opname != "LOAD_FAST_AND_CLEAR":
            names = op.argval if isinstance(op.argval, tuple) else (op.argval,)
            yield from (("LOAD_FAST", name) for name in names[op.opname.startswith("STORE") :])
        elif op.opname not in ("EXTENDED_ARG", "PUSH_NULL"):
            yield op.opname, op.argval if isinstance(op.argval, str) else None
