"""A live PyTorch network as a function of its weights."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from keepstep.adapters.torch import private as modules
from keepstep.runtime.errors import UnsupportedError
from keepstep.snapshots import introspection
from keepstep.snapshots.description import Role


class HeldWeight(NamedTuple):
    """A tensor that the live network holds, with all of its names.

    `listed` says whether it is in the state dict. If not, it is saved only if a method uses it.
    """

    names: tuple[str, ...]
    role: Role
    value: Tensor
    listed: bool = True


class Traceable(Protocol):
    """A network's weights at the time of wrapping, and a way to call it with other weights."""

    weights: list[HeldWeight]

    def modes(self) -> list[str]:
        """Return the network's current mode, followed by any other modes that it has."""

    def call(
        self, name: str, mode: str, values: Sequence[Tensor], args: tuple[object, ...]
    ) -> tuple[object, dict[int, Tensor]]:
        """Call the method `name` in `mode`, with `values` in place of the weights.

        Returns the method's output, and the tensors that it assigned to weights, by weight index.
        """


class ModuleSource:
    """The `Traceable` for an `nn.Module`, or for a function that uses modules.

    It also finds modules that are not registered as submodules, such as those in a plain list.
    """

    def __init__(self, root: object) -> None:
        self._root = root
        self._modules: dict[int, nn.Module] = {}
        self._places: list[list[tuple[dict[str, Any], str]]] = []
        self._index: dict[int, int] = {}
        self.weights: list[HeldWeight] = []
        for path, top in introspection.walk(root):
            if isinstance(top, nn.Module) and id(top) not in self._modules:
                prefix = ".".join(str(key).replace(".", "_") for key in path if key != "_modules")
                listed = top is root or not isinstance(root, nn.Module)
                for name, module in top.named_modules(prefix=prefix, remove_duplicate=False):
                    self._add(module, f"{name}." if name else "", listed)

    def _add(self, module: nn.Module, prefix: str, listed: bool) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            raise UnsupportedError(
                f"Cannot save a snapshot of {prefix[:-1] or 'a module'}, which is TorchScript. "
                "Pass the module that it was created from."
            )
        self._modules[id(module)] = module
        for holder in (modules.parameters(module), modules.buffers(module), vars(module)):
            for key, value in holder.items():
                if not isinstance(value, Tensor):
                    continue
                role: Role = "state"
                if holder is modules.parameters(module):
                    role = "trainable" if value.requires_grad else "frozen"
                elif holder is vars(module) or key in modules.non_persistent(module):
                    role = "trainable" if value.requires_grad and value.is_leaf else "fixed"
                index = self._index.setdefault(id(value), len(self.weights))
                if index == len(self.weights):
                    in_state = listed and role != "fixed" and holder is not vars(module)
                    self.weights.append(HeldWeight((), role, value, in_state))
                    self._places.append([])
                held = self.weights[index]
                self.weights[index] = held._replace(names=(*held.names, prefix + key))
                self._places[index].append((holder, key))

    def modes(self) -> list[str]:
        first = next(iter(self._modules.values()))
        modes = ["train", "eval"] if first.training else ["eval", "train"]
        # A user's override of `train` may do anything, so it is neither run nor imitated.
        own = any(
            type(module).train is not nn.Module.train and not _harmless_train(module)
            for module in self._modules.values()
        )
        return modes[:1] if own else modes

    def call(
        self, name: str, mode: str, values: Sequence[Tensor], args: tuple[object, ...]
    ) -> tuple[object, dict[int, Tensor]]:
        with self._kept():
            if mode != self.modes()[0]:
                for module in self._modules.values():
                    module.training = mode == "train"
            for places, value in zip(self._places, values, strict=True):
                for holder, key in places:
                    holder[key] = value
            output = introspection.method(self._root, name)(*args)
            return output, {
                index: holder[key]
                for index, places in enumerate(self._places)
                for holder, key in places
                if isinstance(holder.get(key), Tensor) and holder[key] is not values[index]
            }

    @contextlib.contextmanager
    def _kept(self) -> Iterator[None]:
        """Undo what a call does to the modules' attributes, and to lists and dicts among them."""
        containers: list[Any] = [
            container
            for module in self._modules.values()
            for container in (vars(module), *vars(module).values())
            if type(container).__module__ in ("builtins", "collections")
            and hasattr(container, "clear")
        ]
        before = list(map(copy.copy, containers))
        try:
            yield
        finally:
            for container, content in zip(containers, before, strict=True):
                _put_back(container, content)


def _harmless_train(module: nn.Module) -> bool:
    """Return whether a module's override of `train` is PyTorch's own or transformers'."""
    # Hugging Face's models override it only to choose among optional kernels.
    return type(module).train.__module__.startswith(("torch.", "transformers."))


def _put_back(container: Any, content: Any) -> None:
    if isinstance(container, dict) and list(container) == list(content):
        dict.update(container, content)
        return
    container.clear()
    (container.update if hasattr(container, "update") else container.extend)(content)


class KerasTraceable:
    """Keras 3 layers, on the PyTorch backend."""

    def __init__(self, root: object) -> None:
        from keepstep.snapshots import keras_layers

        self._layers = layers = keras_layers.KerasTraceable(root)
        self.weights = [
            HeldWeight((name.replace("/", "."),), role, variable.value)
            for name, role, variable in zip(
                layers.names, layers.roles, layers.variables, strict=True
            )
        ]

    def modes(self) -> list[str]:
        return [""]

    def call(
        self, name: str, mode: str, values: Sequence[Tensor], args: tuple[object, ...]
    ) -> tuple[object, dict[int, Tensor]]:
        return self._layers.call(name, values, args)
