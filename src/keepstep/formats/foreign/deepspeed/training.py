"""The state of DeepSpeed's optimizer by parameter, in a form that is the same for every stage."""

from dataclasses import dataclass, field
from typing import Any

from keepstep.formats.foreign.deepspeed.partitions import Pieces
from keepstep.formats.foreign.deepspeed.state_files import StateFile, items
from keepstep.formats.foreign.pickles import plain
from keepstep.formats.foreign.pickles.parsing import Instance
from keepstep.manifest.schema import Shape

STEP = "step"
_SCALER = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


@dataclass
class Parameter:
    """One parameter of the optimizer.

    Attributes:
        name: Its key in the model's state dict, or `None` if the files do not show which that is.
        group: The position of its parameter group.
        master: The copy that the optimizer updates, if that is not the model's own tensor.
        state: Its optimizer state. A value is `Pieces`, or a record of the optimizer's file.
    """

    name: str | None
    shape: Shape | None
    group: int
    master: Pieces | None
    state: dict[Any, Any]


@dataclass
class Training:
    """What DeepSpeed's optimizer has saved.

    Attributes:
        file: The file that has the records.
        groups: The records of each parameter group's settings.
        loss_scaler: The state of a dynamic loss scaler, or an empty dict.
        unreadable: Why the optimizer state cannot be given by parameter, if it cannot.
    """

    file: StateFile
    loss_scaler: dict[str, Any]
    groups: list[dict[Any, Any]] = field(default_factory=list)
    parameters: list[Parameter] = field(default_factory=list)
    unreadable: str = ""


@dataclass
class TorchState:
    """The `state_dict` of the PyTorch optimizer that DeepSpeed wraps.

    Attributes:
        groups: The records of each parameter group's settings.
        tensors: For each tensor that it optimizes, its group's position and its state's records.
    """

    groups: list[dict[Any, Any]]
    tensors: list[tuple[int, dict[Any, Any]]]

    @classmethod
    def parse(cls, record: object) -> "TorchState":
        """Parse the record of a `state_dict`."""
        saved = items(record)
        groups, states = list(map(items, saved["param_groups"])), items(saved["state"])
        tensors = []
        for position, group in enumerate(groups):
            # Fused optimizers count the steps of a whole group.
            step = {STEP: group.pop(STEP)} if STEP in group else {}
            group.pop("param_names", None)
            for key in group.pop("params"):
                state = items(states.get(key))
                tensors.append((position, step | state if state else state))
        return cls(groups, tensors)


def loss_scaler(saved: dict[Any, Any]) -> dict[str, Any]:
    """Return the dynamic loss scaler's state, given the records that the optimizer saved."""
    if saved.get("dynamic_loss_scale") is not True:
        return {}
    scaler = saved.get("loss_scaler")
    held = plain.attributes(scaler) if type(scaler) is Instance else saved
    if held.get("last_overflow_iter") is None:  # Only float16 has its loss scaled.
        return {}
    return {name: plain.value(held[name]) for name in _SCALER if name in held}
