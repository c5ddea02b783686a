"""The adapter for the segment trees in the state of TorchRL's prioritized samplers.

The trees are C++ classes in a private module. `tests/rl/test_torchrl.py` fails when they change.
"""

import importlib
from typing import Any

import numpy as np

from keepstep.graph import registry
from keepstep.graph.adapter import StateAdapter
from keepstep.runtime.errors import MismatchError

_MODULE = importlib.import_module("torchrl._torchrl")


class SegmentTreeAdapter(StateAdapter):
    """Handles a tree through its leaves, from which it computes its inner nodes."""

    holds_user_arrays = False

    def __init__(self, cls: type) -> None:
        self.name = f"torchrl.{cls.__name__}"

    def get_state(self, obj: Any) -> dict[str, Any]:
        return {"leaves": obj[np.arange(len(obj))]}

    def set_state(self, obj: Any, state: dict[str, Any]) -> None:
        leaves = np.asarray(state["leaves"])
        if leaves.shape != (len(obj),):
            raise MismatchError(
                f"The sampler has room for {len(obj)} priorities, and the checkpoint has "
                f"{leaves.size}. Build the replay buffer with the size that the run had."
            )
        obj[np.arange(len(obj))] = leaves


for _name in (
    "SumSegmentTreeFp32",
    "SumSegmentTreeFp64",
    "MinSegmentTreeFp32",
    "MinSegmentTreeFp64",
):
    _cls = getattr(_MODULE, _name)
    registry.add(SegmentTreeAdapter(_cls), _cls)
