"""Adapters for `torch.Generator` and for PyTorch's global RNGs."""

from types import ModuleType
from typing import Any

import torch
from torch.utils.data import get_worker_info

from keepstep.adapters.torch import devices, distributed
from keepstep.graph.adapter import RandomGenerator
from keepstep.runtime.errors import printable
from keepstep.runtime.warnings import warn

# The state's key for the index of the device that the process was using.
_OWN = "own_device"


class GeneratorAdapter(RandomGenerator):
    """Handles a `torch.Generator` on any device."""

    name, holds_user_arrays = "torch.Generator", False

    def get_state(self, obj: torch.Generator) -> dict[str, object]:
        return {"device": obj.device.type, "state": obj.get_state()}

    def set_state(self, obj: torch.Generator, state: dict[str, Any]) -> None:
        obj.set_state(torch.as_tensor(state["state"], device="cpu"))

    def signature(self, obj: torch.Generator) -> str:
        return f"torch.Generator({obj.device.type})"

    def reseed(self, obj: torch.Generator, seed: int) -> None:
        obj.manual_seed(seed)

    def create(self, state: dict[str, Any]) -> object:
        if state["device"] != "cpu" and not torch.accelerator.is_available():
            return state
        return torch.Generator(state["device"]).set_state(state["state"])


class GlobalRandom:
    """The default RNGs of the CPU and of each accelerator. It implements `GlobalGenerator`.

    For each type of accelerator, the state has a list of RNG states by device index.
    """

    def get_state(self) -> dict[str, object]:
        state: dict[str, object] = {"cpu": torch.get_rng_state(), "cuda": []}
        kind = devices.accelerator_kind()
        if (module := _module_in_use()) is not None:
            end_step()
            state[kind] = [module.get_rng_state(index) for index in range(module.device_count())]
            state[_OWN] = _own_index(module)
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        torch.set_rng_state(torch.as_tensor(state["cpu"], device="cpu"))
        for kind, saved in state.items():
            if kind not in ("cpu", _OWN) and saved:
                _set_devices(kind, saved, state.get(_OWN))

    def draw(self) -> int:
        return int(torch.randint(2**63 - 1, (), device="cpu"))

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if (module := _module_in_use()) is not None:
            module.manual_seed(seed)

    def seeded_state(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        module = _module_in_use()
        on_device = None if module is None else module.get_rng_state(_own_index(module))
        return torch.get_rng_state(), on_device

    def set_seeded_state(self, state: tuple[torch.Tensor, torch.Tensor | None]) -> None:
        on_host, on_device = state
        torch.set_rng_state(on_host)
        if on_device is not None and (module := _module_in_use()) is not None:
            module.set_rng_state(on_device, _own_index(module))


def end_step() -> None:
    """Make cuDNN's recurrent layers seed their dropout from the device's RNG at their next call.

    They keep an RNG of their own, which cannot be read. PyTorch seeds it again only after the
    device's RNG has been set, as a restore does. Setting that RNG to its current value after every
    step gives an unbroken run the same dropout as a resumed one, and changes nothing else.
    """
    if torch.cuda.default_generators and uses_accelerator():
        for generator in torch.cuda.default_generators:
            generator.set_offset(generator.get_offset())


def uses_accelerator() -> bool:
    """Whether this process has started to use an accelerator that has an RNG."""
    return _module_in_use() is not None


def _module_in_use() -> ModuleType | None:
    """Return the module of the accelerator, such as `torch.cuda`, if this process has used it.

    Touching the RNG of an unused device would initialize it, which takes memory, and fails in a
    forked process.
    """
    if (module := _module_of(devices.accelerator_kind())) is None:
        return None
    if hasattr(module, "is_initialized"):
        return module if module.is_initialized() else None
    return module if module.is_available() and get_worker_info() is None else None


def _module_of(kind: str) -> ModuleType | None:
    """Return the module for a device type, such as `torch.cuda` for `"cuda"`.

    Return `None` if this build does not support that type, or if it has no RNG state.
    """
    module = torch.get_device_module(kind) if kind and kind == devices.accelerator_kind() else None
    return module if hasattr(module, "get_rng_state") else None


def _own_index(module: ModuleType) -> int:
    return int(module.current_device()) if hasattr(module, "current_device") else 0


def _set_devices(kind: str, saved: list[torch.Tensor], saved_index: int | None) -> None:
    """Restore the RNG state of each device of one type, and warn if devices are missing.

    `saved_index` is the index of the device that the saving process was using.
    """
    module = _module_of(kind)
    present = module.device_count() if module is not None and module.is_available() else 0
    if module is not None and present:
        _set_present_devices(module, present, saved, saved_index)
    # A rank of a distributed job uses only its own device's RNG.
    has_all_it_needs = present and saved_index is not None and distributed.world(None) is not None
    if len(saved) > present and not has_all_it_needs:
        name = printable(kind.upper())
        warn(
            "device-count-changed",
            f"RNG state was saved for {len(saved)} {name} devices, and there are {present}.",
        )


def _set_present_devices(
    module: ModuleType, present: int, saved: list[torch.Tensor], saved_index: int | None
) -> None:
    states: dict[int, torch.Tensor | None] = dict(enumerate(saved))
    if hasattr(module, "init"):
        # Before this, PyTorch only queues a state, and would apply an earlier seed after it.
        module.init()
    if saved_index is not None:
        # A rank may resume on another device. The states of the two devices are then swapped.
        own = _own_index(module)
        states |= {saved_index: states.get(own), own: states[saved_index]}
    for index in range(present):
        if (state := states.get(index)) is not None:
            module.set_rng_state(torch.as_tensor(state, device="cpu"), index)
