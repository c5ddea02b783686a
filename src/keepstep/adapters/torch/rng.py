"""PyTorch's random generators."""

from typing import Any

import torch

from keepstep.adapters.torch import devices, distributed
from keepstep.graph.adapter import CreatesFromState, RandomGenerator
from keepstep.runtime.errors import printable
from keepstep.runtime.warnings import warn

# The index of the device that the process was working on.
_OWN = "own_device"


class GeneratorAdapter(RandomGenerator, CreatesFromState):
    """`torch.Generator`, on any device."""

    name, holds_user_arrays = "torch.Generator", False

    def get_state(self, obj: Any) -> Any:
        return {"device": obj.device.type, "state": obj.get_state()}

    def set_state(self, obj: Any, state: Any) -> None:
        obj.set_state(state["state"])

    def signature(self, obj: Any) -> str:
        return f"torch.Generator({obj.device.type})"

    def reseed(self, obj: Any, seed: int) -> None:
        obj.manual_seed(seed)

    def create(self, state: Any) -> Any:
        if state["device"] != "cpu" and not torch.accelerator.is_available():
            return state
        return torch.Generator(state["device"]).set_state(state["state"])


class GlobalRandom:
    """The default generators of the CPU and of each accelerator. See `GlobalGenerator`.

    The state has a list for each kind of accelerator, by device index.
    """

    def get_state(self) -> Any:
        state: dict[str, Any] = {"cpu": torch.get_rng_state(), "cuda": []}
        kind = devices.accelerator_kind()
        module = _module_of(kind)
        # Asking an unused device for its state would start it, and take some of its memory.
        if module is not None and getattr(module, "is_initialized", module.is_available)():
            state[kind] = [module.get_rng_state(index) for index in range(module.device_count())]
            state[_OWN] = _own_index(module)
        return state

    def set_state(self, state: Any) -> None:
        torch.set_rng_state(torch.as_tensor(state["cpu"], device="cpu"))
        for kind, saved in state.items():
            if kind not in ("cpu", _OWN) and saved:
                _set_devices(kind, saved, state.get(_OWN))

    def draw(self) -> int:
        return int(torch.randint(2**63 - 1, (), device="cpu"))

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def host_state(self) -> Any:
        return torch.get_rng_state()

    def set_host_state(self, state: Any) -> None:
        torch.set_rng_state(state)


def _module_of(kind: str) -> Any:
    """The module of this build's accelerator, if it is of that kind and has generators."""
    module = torch.get_device_module(kind) if kind and kind == devices.accelerator_kind() else None
    return module if hasattr(module, "get_rng_state") else None


def _own_index(module: Any) -> int:
    return int(module.current_device()) if hasattr(module, "current_device") else 0


def _set_devices(kind: str, saved: list[Any], own_then: int | None) -> None:
    module = _module_of(kind)
    present = module.device_count() if module is not None and module.is_available() else 0
    states = dict(enumerate(saved))
    if present and hasattr(module, "init"):
        module.init()  # Otherwise a state is only queued, and a seed queued earlier is set last.
    if present and own_then is not None:
        # A rank may have come back on another device. The two change places.
        own = _own_index(module)
        states |= {own_then: states.get(own), own: states[own_then]}
    for index in range(present):
        if states.get(index) is not None:
            module.set_rng_state(torch.as_tensor(states[index], device="cpu"), index)
    # A rank of a job draws on its own device alone.
    has_all_it_needs = present and own_then is not None and distributed.world(None) is not None
    if len(saved) > present and not has_all_it_needs:
        name = printable(kind.upper())
        warn(
            "device-count-changed",
            f"Generators were saved for {len(saved)} {name} devices, and there are {present}.",
        )
