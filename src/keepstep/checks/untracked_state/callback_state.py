"""Deciding which changing attributes of a trainer's callback deserve a warning.

Most callbacks only time or log a run, and many attributes are set anew before each use. This reads
the callback's bytecode, so it is a heuristic. The resume check reports whatever it misses.
"""

import dis
import functools
import inspect
import itertools
import re
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from keepstep.checks.untracked_state.reads import method_reads
from keepstep.graph import readonly
from keepstep.graph.introspection import attributes_of, package_of

_TRAINERS = ("keras", "lightning", "pytorch_lightning", "tf_keras", "transformers")
_SAVING_METHODS = ("state_dict", "state", "on_save_checkpoint")
_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
# Names with which code changes a model, an optimizer or a dataset, such as `copy_` and `assign`.
_CHANGES_OTHERS = re.compile(
    r"[a-z]\w*_|assign.*|set_(?!description|postfix).*|setattr|load_.*|param_groups|no_grad|.*seed"
)
_CHANGES_IN_PLACE = re.compile(
    r"[a-z]\w*_|assign.*|add|append.*|extend|insert|pop.*|update|setdefault"
)
_STARTS = re.compile(r"on_\w+_(begin|start)")


def matters(callback: object, name: str) -> bool:
    """Whether a resumed run would miss an attribute of a callback that changes between saves."""
    cls: type = type(callback)
    saving = [method for method in _SAVING_METHODS if callable(getattr(cls, method, None))]
    if any(method_reads(callback, method, [name]) for method in saving):
        return False
    value = attributes_of(callback).get(name)
    if is_set_at_each_start([cls], name, has_items=isinstance(value, list | dict)):
        return False
    return _holds_training_state(value) or (_changes_run(cls) and _reads_earlier_value(cls, name))


def is_set_by(callbacks: Iterable[object], owner: type, name: str) -> bool:
    """Whether a callback assigns an attribute of another object anew at each start."""
    # Keras has traced an earlier value into its training step, and a resumed run would not.
    is_traced = any(package_of(base) in ("keras", "tf_keras") for base in owner.__mro__)
    classes = [type(callback) for callback in callbacks]
    return bool(classes) and not is_traced and is_set_at_each_start([*classes, owner], name)


def _holds_training_state(value: Any) -> bool:
    """Whether a value, or an item of it, is a module, an RNG or an array that is no scalar."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(
        readonly.is_module(type(one)) or readonly.is_rng(one) or bool(getattr(one, "shape", ()))
        for one in (value, next(iter(items), None))
    )


@functools.lru_cache(maxsize=1024)
def _changes_run(cls: type) -> bool:
    """Whether a callback's code assigns to another object, or calls something that changes one."""
    for code, ops in _methods(cls):
        if code.co_name == "__init__":
            continue
        if any(map(_CHANGES_OTHERS.fullmatch, code.co_names)):
            return True
        own = {op.argval for op in ops if op.opname == "STORE_ATTR"}
        if own - _own_names(cls):
            return True
    return False


@functools.lru_cache(maxsize=1024)
def _own_names(cls: type) -> set[str]:
    """The attributes that a callback's methods use directly on `self`."""
    found = set()
    for _, ops in _methods(cls):
        plain = [op for op in ops if op.opname not in ("COPY", "EXTENDED_ARG")]
        for before, op in itertools.pairwise(plain):
            # Since Python 3.13, one instruction may load two variables.
            loaded = before.argval[-1] if isinstance(before.argval, tuple) else before.argval
            if op.opname in ("STORE_ATTR", *_LOADS) and loaded == "self":
                found.add(op.argval)
    return found


def _reads_earlier_value(cls: type, name: str) -> bool:
    """Whether a method reads the attribute without having assigned it first."""
    return any(_uses(ops, name) and not _assigns_first(ops, name) for _, ops in _methods(cls))


def is_set_at_each_start(classes: Iterable[type], name: str, *, has_items: bool = False) -> bool:
    """Whether these classes change an attribute only by assigning it anew in a start hook.

    A resumed run calls such a hook, for example `on_epoch_begin`, before it needs the attribute.
    """
    is_set = False
    for code, ops in (method for cls in classes for method in _methods(cls)):
        if code.co_name == "__init__" or not (uses := _uses(ops, name)):
            continue
        if _STARTS.fullmatch(code.co_name) and _assigns_first(ops, name):
            is_set |= code.co_name not in ("on_train_begin", "on_train_start", "on_fit_start")
            continue
        following = [ops[index + 1] for index in uses]
        if (
            any(ops[index].opname == "STORE_ATTR" for index in uses)
            or any(
                op.opname in _LOADS and _CHANGES_IN_PLACE.fullmatch(op.argval) for op in following
            )
            or (has_items and any(op.opname == "STORE_SUBSCR" for op in ops))
        ):
            return False
    return is_set


def _assigns_first(ops: list[dis.Instruction], name: str) -> bool:
    """Whether a method assigns the attribute before it reads it, and not only under a condition."""
    uses = [ops[index] for index in _uses(ops, name)]
    stores = list(itertools.takewhile(lambda op: op.opname == "STORE_ATTR", uses))
    if not stores:
        return False
    jumps = [op for op in ops if op.opcode in dis.hasjrel and op.offset < stores[0].offset]
    return len(stores) > 1 or all(op.argval <= stores[0].offset for op in jumps)


def _uses(ops: list[dis.Instruction], name: str) -> list[int]:
    return [
        index
        for index, op in enumerate(ops)
        if op.opname in ("STORE_ATTR", *_LOADS) and op.argval == name
    ]


@functools.lru_cache(maxsize=1024)
def _methods(cls: type) -> list[tuple[CodeType, list[dis.Instruction]]]:
    """The code of the methods that a callback adds to its trainer's classes."""
    members = [
        inspect.unwrap(member)
        for base in cls.__mro__
        if package_of(base) not in _TRAINERS
        for member in vars(base).values()
        if inspect.isfunction(member)
    ]
    codes = [one for m in members if inspect.isfunction(m) for one in _with_inner(m.__code__)]
    return [(code, list(dis.get_instructions(code))) for code in codes]


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)
