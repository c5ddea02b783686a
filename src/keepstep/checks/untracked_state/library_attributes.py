"""Distinguishing a library's internal attributes from the state of a training run.

A framework's modules and optimizers have many caches, hooks and flags, whose names change between
versions. So most names are not listed here, but read from the bytecode of the framework's classes.
An attribute is internal if its name is private and the framework uses it, or if the framework
assigns it outside `__init__`. That is a heuristic, so it only affects warnings, never what is
saved.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType

from keepstep.graph import readonly
from keepstep.graph.introspection import package_of

FRAMEWORKS = frozenset(
    {"flax", "keepstep", "keras", "sonnet", "tensorflow", "tf_keras", "torch"}
    | {"lightning", "pytorch_lightning"}
)
# These flags switch a layer between training and evaluation. A loop sets them as needed.
_MODE, _FLAX_MODES = "training", ("deterministic", "use_running_average", "decode")
_TRAINER = "transformers.trainer.Trainer"
# For some classes, the attributes that they recompute before use, or that they only log.
_DERIVED = {
    _TRAINER: (
        *("_metrics", "_stored_metrics", "_pending_metrics", "_logs", "_pending_extra_logs"),
        *("_total_train_tokens", "_current_train_step_time"),
    ),
    "torch.optim.optimizer.Optimizer": ("defaults", "param_groups", "state", "_opt_called"),
    "torchmetrics.metric.Metric": ("_computed", "_forward_cache"),
    "torchmetrics.collections.MetricCollection": ("_groups", "_groups_checked", "_state_is_copy"),
    "diffusers.training_utils.EMAModel": ("cur_decay_value", "temp_stored_params"),
}


@functools.lru_cache(maxsize=65536)
def is_library_attribute(cls: type, name: str) -> bool:
    """Whether the attribute `name` of a class's instances is internal to a library."""
    if any(name in _DERIVED.get(base, ()) for base in readonly.class_names(cls)):
        return True
    if _TRAINER in readonly.class_names(cls):  # Only attributes that a subclass adds are checked.
        known = [base for base in cls.__mro__ if package_of(base) in ("keepstep", "transformers")]
        return any(name in _methods_by_name(base) for base in known)
    if not readonly.is_container_or_optimizer(cls):
        return False
    bases = [base for base in cls.__mro__ if package_of(base) in FRAMEWORKS]
    methods = [code for base in bases for code in _methods_by_name(base).get(name, ())]
    if name.startswith("_"):
        return bool(methods)
    if name in _FLAX_MODES and "flax" in map(package_of, bases):
        return True
    return bool(bases) and (
        name == _MODE or any(_assigns_after_init(code, name) for code in methods)
    )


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


def _assigns_after_init(code: CodeType, name: str) -> bool:
    if code.co_name in ("__init__", "__setstate__"):
        return False
    return any(op.opname == "STORE_ATTR" and op.argval == name for op in dis.get_instructions(code))
