"""PyTorch's random generators."""

from typing import Any

import torch

from keepstep.errors import warn
from keepstep.graph.adapter import StateAdapter


class GeneratorAdapter(StateAdapter):
    """`torch.Generator`, on any device."""

    name, generator, holds_user_arrays = "torch.Generator", True, False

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
    """The default generators of the CPU and of each CUDA device. See `GlobalGenerator`."""

    def get_state(self) -> Any:
        # Asking an unused CUDA for its state would start it, and take memory on a device.
        used = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        return {
            "cpu": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state_all() if used else [],
        }

    def set_state(self, state: Any) -> None:
        torch.set_rng_state(torch.as_tensor(state["cpu"], device="cpu"))
        saved, present = state["cuda"], torch.cuda.device_count() if state["cuda"] else 0
        if present:
            # Otherwise the state is only queued, and a seed queued earlier would be set last.
            torch.cuda.init()  # type: ignore[no-untyped-call]
        torch.cuda.set_rng_state_all([torch.as_tensor(s, device="cpu") for s in saved[:present]])
        if len(saved) > present:
            warn(f"Generators were saved for {len(saved)} CUDA devices, and there are {present}.")

    def draw(self) -> int:
        return int(torch.randint(2**63 - 1, (), device="cpu"))

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def host_state(self) -> Any:
        return torch.get_rng_state()

    def set_host_state(self, state: Any) -> None:
        torch.set_rng_state(state)
