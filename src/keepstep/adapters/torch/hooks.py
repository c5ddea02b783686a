"""The hooks that deliver pending values to modules and optimizers that appear after a restore.

They are PyTorch's global hooks, so nothing is added to a model, and it can still be copied and
pickled. They are registered only while some value is pending.
"""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from keepstep import pending
from keepstep.adapters.torch import private
from keepstep.adapters.torch.wrappers import unwrap
from keepstep.pending import Restoration

_handles: dict[str, RemovableHandle] = {}
# The names of the hooks that are running now.
_running: list[str] = []
_undo_suppression: list[Callable[[], None]] = []
# The restores whose model has had a forward pass or an optimizer step since.
_forwarded: "weakref.WeakSet[Restoration]" = weakref.WeakSet()
# For each restore, the untracked modules that have already triggered a search, by `id`.
_called: "weakref.WeakKeyDictionary[Restoration, weakref.WeakValueDictionary[int, nn.Module]]" = (
    weakref.WeakKeyDictionary()
)
# For each restore, the `id`s of the optimizers that have taken a step since.
_stepped: "weakref.WeakKeyDictionary[Restoration, set[int]]" = weakref.WeakKeyDictionary()

T = TypeVar("T")


def eagerly(function: Callable[..., T], *args: object) -> T:
    """Call a function eagerly. In compiled code, this causes a graph break."""
    if torch.compiler.is_compiling():
        function = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
    return function(*args)


def suppress_global_hook_warning() -> Callable[[], None]:
    """Suppress the warning of `torch.compile` about global hooks. Return a function to undo it."""
    warnings.filterwarnings("ignore", private.COMPILE_WARNING, UserWarning)
    added = warnings.filters[0]

    def undo() -> None:
        with contextlib.suppress(ValueError):
            warnings.filters.remove(added)  # type: ignore[attr-defined]

    return undo


def watch(wanted: bool) -> None:
    """Register the hooks that the open restores need, or remove them all if not `wanted`."""
    for name, (register, hook) in _HOOKS.items():
        needed = wanted and (name != "forward" or any(map(_awaits_forward, pending.active())))
        if needed and name not in _handles:
            _handles[name] = register(hook)
        elif not needed and name in _handles and _removable(name):
            _handles.pop(name).remove()
    if "forward" in _handles and not _undo_suppression:
        _undo_suppression.append(suppress_global_hook_warning())
    elif "forward" not in _handles and _undo_suppression:
        _undo_suppression.pop()()


def _removable(name: str) -> bool:
    # PyTorch may be iterating over its hooks, and then only the last one can be removed. Any other
    # stays registered for now, and does nothing.
    return name not in _running or private.runs_last(_handles[name])


def _awaits_forward(restoration: Restoration) -> bool:
    """Whether a restore still needs the forward hook, which slows down every module call.

    It does until the first forward pass or step, while values are pending under a plain dict or
    list, and while an initializer may still overwrite a restored weight.
    """
    return (
        restoration not in _forwarded
        or restoration.has_unwatched_pending
        or bool(restoration.provisional)
    )


@contextlib.contextmanager
def _inside(name: str) -> Iterator[None]:
    """Mark the hook `name` as running, and afterwards remove the hooks that are not needed."""
    _running.append(name)
    try:
        yield
    finally:
        watch(bool(pending.active()))
        _running.remove(name)


def _on_attach(kind: str) -> Callable[[nn.Module, str, object], object]:
    """Return a hook that restores a new module, parameter or buffer as it is registered."""

    def offer(module: nn.Module, name: str, child: object) -> object:
        with _inside(kind):
            result = pending.offer(module, name, child, provisional=True)
        return None if result is child else result

    def hook(module: nn.Module, name: str, child: object) -> object:
        # Compiled code routinely assigns to buffers, and that must not cause a graph break.
        if child is None or (kind == "buffer" and torch.compiler.is_compiling()):
            return None
        return eagerly(offer, module, name, child)

    return hook


def _before_forward(module: nn.Module, _: object) -> None:
    """Deliver pending values to objects that no registration hook has seen."""
    if torch.compiler.is_compiling():
        return
    for restoration in pending.active():
        restoration.confirm_provisional()
        if restoration.is_anchor(unwrap(module).module):
            if restoration not in _forwarded:
                _forwarded.add(restoration)
                restoration.scan(final=False)
        elif restoration.has_unwatched_pending:
            # This module is not known to be tracked, but it may have been added to a plain dict or
            # list, which no hook sees.
            called = _called.setdefault(restoration, weakref.WeakValueDictionary())
            if id(module) not in called:
                called[id(module)] = module
                restoration.scan(quick=True, final=False)
    watch(bool(pending.active()))


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Deliver pending values, such as optimizer state, before an optimizer's step uses them."""
    if torch.compiler.is_compiling():
        return
    with _inside("step"):
        for restoration in pending.active():
            restoration.confirm_provisional(stepping=True)
            seen = _stepped.setdefault(restoration, set())
            quick = id(optimizer) in seen
            seen.add(id(optimizer))
            _forwarded.add(restoration)
            restoration.scan(quick=quick)


_HOOKS: dict[str, tuple[Callable[..., RemovableHandle], Callable[..., object]]] = {
    "module": (module_hooks.register_module_module_registration_hook, _on_attach("module")),
    "parameter": (
        module_hooks.register_module_parameter_registration_hook,
        _on_attach("parameter"),
    ),
    "buffer": (module_hooks.register_module_buffer_registration_hook, _on_attach("buffer")),
    "forward": (module_hooks.register_module_forward_pre_hook, _before_forward),
    "step": (register_optimizer_step_pre_hook, _before_step),
}
