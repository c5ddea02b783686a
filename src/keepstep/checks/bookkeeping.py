"""Telling the attributes that a library keeps for itself from those that are a run's state.

A framework's modules and optimizers are full of caches, hooks and flags, whose names change from
one version to the next. So they are not listed here, but read from the code of its classes: a
private name that the framework uses, or any name that it sets outside `__init__`, is its own.
That is a guess, so it only decides what the audit warns of, and never what is saved.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType

from keepstep.graph import registry
from keepstep.graph.adapter import ContainerAdapter, OptimizerAdapter
from keepstep.graph.attributes import package_of

FRAMEWORKS = frozenset(
    {"flax", "keepstep", "keras", "sonnet", "tensorflow", "tf_keras", "torch"}
    | {"lightning", "pytorch_lightning"}
)
# Whether a layer is training or evaluating, which a loop sets whenever it needs to.
_MODE, _FLAX_MODES = "training", ("deterministic", "use_running_average", "decode")
_TRAINER = "transformers.trainer.Trainer"
# What some classes work out again before they use it, or only log.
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
def is_bookkeeping(cls: type, name: str) -> bool:
    """Whether an attribute of a class's objects is the library's own affair."""
    if any(name in _DERIVED.get(base, ()) for base in registry.lineage(cls)):
        return True
    if _TRAINER in registry.lineage(cls):  # Only what a subclass adds is unknown.
        known = [base for base in cls.__mro__ if package_of(base) in ("keepstep", "transformers")]
        return any(name in _code_by_name(base) for base in known)
    if not isinstance(registry.adapter_for_class(cls), ContainerAdapter | OptimizerAdapter):
        return False
    bases = [base for base in cls.__mro__ if package_of(base) in FRAMEWORKS]
    users = [code for base in bases for code in _code_by_name(base).get(name, ())]
    if name.startswith("_"):
        return bool(users)
    if name in _FLAX_MODES and "flax" in map(package_of, bases):
        return True
    return bool(bases) and (name == _MODE or any(_sets_later(code, name) for code in users))


@functools.lru_cache(maxsize=4096)
def _code_by_name(cls: type) -> dict[str, list[CodeType]]:
    """For each name that a class's methods use, those methods."""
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


def _sets_later(code: CodeType, name: str) -> bool:
    if code.co_name in ("__init__", "__setstate__"):
        return False
    return any(op.opname == "STORE_ATTR" and op.argval == name for op in dis.get_instructions(code))
