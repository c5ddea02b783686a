"""Distinguishing the attributes that a library defines from those of the user's own code.

The names change between versions, so they are read from the bytecode of the library's classes. That
is a heuristic, so it only affects warnings, never what is saved.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType

from keepstep.graph import readonly
from keepstep.graph.introspection import is_installed_class, package_of

FRAMEWORKS = frozenset(
    {"flax", "keepstep", "keras", "sonnet", "tensorflow", "tf_keras", "torch"}
    | {"lightning", "pytorch_lightning"}
)
# These flags switch a layer between training and evaluation. A loop sets them as needed.
_MODE, _FLAX_MODES = "training", ("deterministic", "use_running_average", "decode")
# At stage 3, DeepSpeed notes on each module when to gather its parameters.
_SET_BY_ZERO = (
    *("applied_pre_backward_ref_cnt", "ds_grads_remaining"),
    *("ds_inflight_param_registry", "ds_recompute_parameters"),
)
_TRAINER, _OPTIMIZER = "transformers.trainer.Trainer", "torch.optim.optimizer.Optimizer"


def is_framework_base(base: type) -> bool:
    """Whether a class is a framework's own module or optimizer, which an adapter saves in full."""
    return package_of(base) in FRAMEWORKS and readonly.is_container_or_optimizer(base)


@functools.lru_cache(maxsize=65536)
def is_internal(cls: type, name: str) -> bool:
    """Whether an attribute is a framework's hook, cache or flag, or is saved by other means.

    In a framework's modules and optimizers, those are the private names that the framework uses,
    and the names that it assigns outside `__init__`.
    """
    names = readonly.class_names(cls)
    if _TRAINER in names:  # The integration saves what `Trainer` itself needs.
        known = [base for base in cls.__mro__ if package_of(base) in ("keepstep", "transformers")]
        return any(_assigns(base, name) for base in known)
    if _OPTIMIZER in names and name in ("defaults", "param_groups", "state", "_opt_called"):
        return True
    if not readonly.is_container_or_optimizer(cls):
        return False
    if name in _SET_BY_ZERO:
        return True
    bases = [base for base in cls.__mro__ if package_of(base) in FRAMEWORKS]
    methods = [code for base in bases for code in _methods_by_name(base).get(name, ())]
    if name.startswith("_"):
        return bool(methods)
    if name in _FLAX_MODES and "flax" in map(package_of, bases):
        return True
    later = [code for code in methods if code.co_name not in ("__init__", "__setstate__")]
    return bool(bases) and (name == _MODE or any(name in _assigned(code) for code in later))


@functools.lru_cache(maxsize=65536)
def is_library_attribute(cls: type, name: str) -> bool:
    """Whether an installed library's class defines an attribute, and so decides if it is saved.

    A setting of a framework's layer, such as a dropout rate, does not count. The framework assigns
    it only once, so any later change is the user's.
    """
    theirs = [b for b in cls.__mro__ if is_installed_class(b) and not is_framework_base(b)]
    if any(_assigns(base, name) for base in theirs):
        return True
    if any(_assigns(base, name) for base in cls.__mro__ if not is_installed_class(base)):
        return False
    # A library may also declare it as a field, or pass its name to `register_buffer` or `setattr`.
    return any(
        name in vars(base)
        or name in getattr(base, "__dataclass_fields__", ())
        or name in _methods_by_name(base)
        for base in theirs
    )


def _assigns(cls: type, name: str) -> bool:
    return any(name in _assigned(code) for code in _methods_by_name(cls).get(name, ()))


@functools.lru_cache(maxsize=4096)
def _assigned(code: CodeType) -> frozenset[str]:
    return frozenset(op.argval for op in dis.get_instructions(code) if op.opname == "STORE_ATTR")


@functools.lru_cache(maxsize=4096)
def _methods_by_name(cls: type) -> dict[str, list[CodeType]]:
    """For each name or string constant in a class's methods, the methods that use it."""
    found: dict[str, list[CodeType]] = {}
    for code in _methods(cls):
        for name in {*code.co_names, *(text for text in code.co_consts if type(text) is str)}:
            found.setdefault(name, []).append(code)
    return found


def _methods(cls: type) -> Iterator[CodeType]:
    for member in vars(cls).values():
        parts = (member.fget, member.fset) if isinstance(member, property) else (member,)
        for part in parts:
            function = inspect.unwrap(part) if inspect.isfunction(part) else None
            if inspect.isfunction(function):
                yield function.__code__
