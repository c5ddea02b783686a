"""Implements `restore_variables_on_create` for the parameters and buffers of PyTorch modules.

A tensor's name is its path from the outermost module, which is known only when that module is
complete. A module counts as complete when it is first called, or else when the block ends.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn
from torch.nn.modules import module as module_hooks

from keepstep.adapters.torch import layer_sizes, private
from keepstep.adapters.torch.hooks import eagerly, suppress_global_hook_warning
from keepstep.adapters.torch.wrappers import named_tensors
from keepstep.graph.registry import Deliver
from keepstep.runtime.patching import creation_hooks_off


class _Creations:
    """Records the modules and tensors that this thread creates, and has the tensors restored."""

    def __init__(self, deliver: Deliver) -> None:
        self._deliver, self._thread = deliver, threading.get_ident()
        self._modules: dict[int, nn.Module] = {}
        self._copied: set[int] = set()
        self._new: set[tuple[int, str]] = set()
        self._done: set[tuple[int, str]] = set()

    def attached(
        self, module: nn.Module, name: str, child: torch.Tensor | nn.Module | None
    ) -> None:
        """Record that a tensor or a submodule has been registered on `module`."""
        if threading.get_ident() == self._thread and child is not None and not creation_hooks_off():
            self._modules[id(module)] = module
            if not isinstance(child, nn.Module) and (id(module), name) not in self._done:
                self._new.add((id(module), name))

    def copying(self, module: nn.Module) -> None:
        """Record that a module is the source of a copy."""
        self._copied.add(id(module))

    def copied(self, module: nn.Module) -> None:
        """Record the tensors and submodules of a new copy, for which no registration hook runs."""
        for name, tensor in (private.parameters(module) | private.buffers(module)).items():
            self.attached(module, name, tensor)
        for name, child in private.submodules(module).items():
            self.attached(module, name, child)

    def called(self, module: nn.Module, _: object) -> None:
        """Restore the new tensors of the model that contains `module`, before its forward pass."""
        if self._new and threading.get_ident() == self._thread:
            self._modules[id(module)] = module
            self.flush(module)

    def flush(self, called: nn.Module | None = None) -> None:
        """Restore the new tensors of all outermost modules, or of those that contain `called`."""
        inner = {
            id(m) for top in self._modules.values() for c in top.children() for m in c.modules()
        }
        for top in [module for key, module in self._modules.items() if key not in inner]:
            if called is not None and not any(module is called for module in top.modules()):
                continue
            found = [
                entry for entry in named_tensors(top, "") if (id(entry[1]), entry[2]) in self._new
            ]
            places = {(id(module), name) for _, module, name, _ in found}
            self._new -= places
            self._done |= places
            unbuilt = {id(m): m for _, m, _, tensor in found if nn.parameter.is_lazy(tensor)}
            if found:
                # A module that was only a template for copies, like the layer passed to
                # `TransformerEncoder`, has no saved values, and that is not an error.
                self._deliver(
                    {path: tensor for path, _, _, tensor in found}, id(top) in self._copied
                )
            for module in unbuilt.values():
                layer_sizes.set_input_size(module)


@contextmanager
def on_create(deliver: Deliver) -> Iterator[None]:
    """Pass the parameters and buffers that are created inside the block to `deliver`, by name."""
    creations = _Creations(deliver)
    with ExitStack() as hooks:
        for register in (
            module_hooks.register_module_module_registration_hook,
            module_hooks.register_module_parameter_registration_hook,
            module_hooks.register_module_buffer_registration_hook,
        ):
            hooks.enter_context(register(partial(eagerly, creations.attached)))
        called = partial(eagerly, creations.called)
        hooks.enter_context(module_hooks.register_module_forward_pre_hook(called))
        hooks.enter_context(private.watching_copies(creations.copying, creations.copied))
        hooks.callback(suppress_global_hook_warning())
        yield
    creations.flush()
