"""The hooks through which pending values reach modules and optimizers.

They are PyTorch's global hooks, so nothing is added to a model, and it can be copied and
pickled as before. They exist only while some value is pending.
"""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules import module as module_hooks
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from keepstep import pending
from keepstep.adapters.torch import private
from keepstep.adapters.torch.wrappers import unwrap
from keepstep.pending import Restoration

_handles: dict[str, RemovableHandle] = {}
_running: list[str] = []
_unhush: list[Callable[[], None]] = []
_forwarded: "weakref.WeakSet[Restoration]" = weakref.WeakSet()
_called: "weakref.WeakKeyDictionary[Restoration, Any]" = weakref.WeakKeyDictionary()
_stepped: "weakref.WeakKeyDictionary[Restoration, set[int]]" = weakref.WeakKeyDictionary()


def eagerly(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function for real, even from compiled code, at the price of a graph break."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(function)(*args)  # type: ignore[no-untyped-call]
    return function(*args)


def hush_global_hook_warning() -> Callable[[], None]:
    """Silence the warning that a global forward hook will fire once more. Returns the undo."""
    warnings.filterwarnings("ignore", private.COMPILE_WARNING, UserWarning)
    added = warnings.filters[0]

    def undo() -> None:
        with contextlib.suppress(ValueError):
            warnings.filters.remove(added)  # type: ignore[attr-defined]

    return undo


def watch(wanted: bool) -> None:
    """Add the hooks that the open restores need, and remove the others."""
    for name, (register, hook) in _HOOKS.items():
        needed = wanted and (name != "forward" or any(map(_awaits_forward, pending.active())))
        if needed and name not in _handles:
            _handles[name] = register(hook)
        elif not needed and name in _handles and _removable(name):
            _handles.pop(name).remove()
    if "forward" in _handles and not _unhush:
        _unhush.append(hush_global_hook_warning())
    elif "forward" not in _handles and _unhush:
        _unhush.pop()()


def _removable(name: str) -> bool:
    # PyTorch may be iterating over its hooks. One that has to stay for now does nothing.
    return name not in _running or private.runs_last(_handles[name])


def _awaits_forward(restoration: Restoration) -> bool:
    return restoration not in _forwarded or restoration.blind or bool(restoration.provisional)


@contextlib.contextmanager
def _inside(name: str) -> Iterator[None]:
    _running.append(name)
    try:
        yield
    finally:
        watch(bool(pending.active()))
        _running.remove(name)


def _on_attach(kind: str) -> Callable[[Any, str, Any], Any]:
    def offer(module: Any, name: str, child: Any) -> Any:
        with _inside(kind):
            result = pending.offer(module, name, child, provisional=True)
        return None if result is child else result

    def hook(module: Any, name: str, child: Any) -> Any:
        # Compiled code assigns to buffers as a matter of course, and must stay in one graph.
        if child is None or (kind == "buffer" and torch.compiler.is_compiling()):
            return None
        return eagerly(offer, module, name, child)

    return hook


def _before_forward(module: Any, _: Any) -> None:
    if torch.compiler.is_compiling():
        return
    for restoration in pending.active():
        restoration.settle()
        if restoration.anchors(unwrap(module).module):
            if restoration not in _forwarded:
                _forwarded.add(restoration)
                restoration.scan(final=False)
        elif restoration.blind:
            # A stranger, which may have been put into a plain dict or list.
            called = _called.setdefault(restoration, weakref.WeakValueDictionary())
            if id(module) not in called:
                called[id(module)] = module
                restoration.scan(quick=True, final=False)
    watch(bool(pending.active()))


def _before_step(optimizer: Any, *_: Any) -> None:
    if torch.compiler.is_compiling():
        return
    with _inside("step"):
        for restoration in pending.active():
            restoration.settle(stepping=True)
            seen = _stepped.setdefault(restoration, set())
            quick = id(optimizer) in seen
            seen.add(id(optimizer))
            _forwarded.add(restoration)
            restoration.scan(quick=quick)


_HOOKS: dict[str, tuple[Callable[[Any], RemovableHandle], Any]] = {
    "module": (module_hooks.register_module_module_registration_hook, _on_attach("module")),
    "parameter": (
        module_hooks.register_module_parameter_registration_hook,
        _on_attach("parameter"),
    ),
    "buffer": (module_hooks.register_module_buffer_registration_hook, _on_attach("buffer")),
    "forward": (module_hooks.register_module_forward_pre_hook, _before_forward),
    "step": (register_optimizer_step_pre_hook, _before_step),
}
