"""Adapters for MuJoCo's `MjData` and `MjModel`, whose values lie in the simulator's own memory."""

import functools
from collections.abc import Iterable
from typing import Any

import mujoco
import numpy as np

from keepstep.graph import registry
from keepstep.graph.adapter import RefusedError, StateAdapter
from keepstep.manifest.dtypes import Array
from keepstep.runtime.errors import MismatchError

_INTEGRATION = mujoco.mjtState.mjSTATE_INTEGRATION
# The assets are large, and come from the model's files.
_ASSETS = ("bvh_", "mesh_", "oct_", "skin_", "tex_")
# Other integers are mostly positions in memory, which a file must not be able to set.
_MASKS = ("geom_conaffinity", "geom_contype")


class DataAdapter(StateAdapter):
    """Handles `MjData`: the state from `mj_getState`, and the values computed from it.

    After a step, positions such as `xpos` are still those from before its last integration. An
    environment reads them before its next step, so computing them anew would change its rewards.
    """

    name, holds_user_arrays = "mujoco.MjData", False

    def get_state(self, obj: Any) -> dict[str, Any]:
        sleep = getattr(mujoco.mjtEnableBit, "mjENBL_SLEEP", 0)
        if obj.model.opt.enableflags & int(sleep):
            raise RefusedError(
                "its MuJoCo model lets bodies sleep, and mj_getState leaves out which ones do. "
                "Turn the sleep flag off, or exclude the simulator's data"
            )
        state = np.empty(mujoco.mj_stateSize(obj.model, _INTEGRATION))
        mujoco.mj_getState(obj.model, obj, state, _INTEGRATION)
        return {"state": state, "computed": _packed(obj, _computed_names())}

    def set_state(self, obj: Any, state: dict[str, Any]) -> None:
        vector = np.array(state["state"], np.float64)
        if vector.shape != (mujoco.mj_stateSize(obj.model, _INTEGRATION),):
            raise MismatchError(
                "The saved MuJoCo state is that of another model, or of a version of MuJoCo with "
                "other state. Build the environment as the run did, or pass its name as keep_live=."
            )
        mujoco.mj_setState(obj.model, obj, vector, _INTEGRATION)
        mujoco.mj_forward(obj.model, obj)  # This finds the contacts.
        _unpack(obj, _computed_names(), state["computed"])
        mujoco.mj_setState(obj.model, obj, vector, _INTEGRATION)


class ModelAdapter(StateAdapter):
    """Handles `MjModel`, whose masses, frictions and options domain randomization changes."""

    name, holds_user_arrays = "mujoco.MjModel", False

    def get_state(self, obj: Any) -> dict[str, Any]:
        options = _packed(obj.opt, _number_names(obj.opt))
        return {"parameters": _packed(obj, _parameter_names()), "options": options}

    def set_state(self, obj: Any, state: dict[str, Any]) -> None:
        _unpack(obj, _parameter_names(), state["parameters"])
        _unpack(obj.opt, _number_names(obj.opt), state["options"])


@functools.cache
def _example() -> Any:
    """Return the data of a small model in which a joint is at its limit."""
    joint = '<joint range="1 2"/><geom size="1"/>'
    model = mujoco.MjModel.from_xml_string(
        f"<mujoco><worldbody><body>{joint}</body></worldbody></mujoco>"
    )
    return mujoco.MjData(model)


@functools.cache
def _computed_names() -> list[str]:
    """Return the arrays of `MjData`, but not those of the constraints, whose sizes vary."""
    before, after = _example(), mujoco.MjData(_example().model)
    mujoco.mj_forward(after.model, after)
    names = _number_names(before)
    return [
        name for name in names if np.size(getattr(before, name)) == np.size(getattr(after, name))
    ]


@functools.cache
def _parameter_names() -> list[str]:
    names = _number_names(_example().model)
    return [*(name for name in names if not name.startswith(_ASSETS)), *_MASKS]


def _number_names(struct: object) -> list[str]:
    """Return the fields of a MuJoCo struct that hold floating-point numbers."""
    fields = {name: getattr(struct, name) for name in dir(struct) if not name.startswith("_")}
    return [
        name
        for name, value in fields.items()
        if isinstance(value, float) or (isinstance(value, np.ndarray) and value.dtype.kind == "f")
    ]


def _packed(struct: object, names: Iterable[str]) -> dict[str, Any]:
    """Put a struct's hundreds of small fields into one array, which is much quicker to save."""
    fields = {name: np.ravel(getattr(struct, name)) for name in names}
    sizes = " ".join(f"{name}:{field.size}" for name, field in fields.items() if field.size)
    return {"sizes": sizes, "values": np.concatenate(list(fields.values()), dtype=np.float64)}


def _unpack(struct: object, names: Iterable[str], packed: dict[str, Any]) -> None:
    """Set the fields that `_packed` has stored, as far as this version of MuJoCo has them."""
    values: Array = np.asarray(packed["values"])
    known, start = set(names), 0
    for name, _, size in (item.partition(":") for item in packed["sizes"].split()):
        saved, start = values[start : start + int(size)], start + int(size)
        live = getattr(struct, name) if name in known else None
        if isinstance(live, float):
            setattr(struct, name, saved.item())
        elif live is not None and live.size == saved.size:
            live[...] = saved.reshape(live.shape)


registry.add(DataAdapter(), mujoco.MjData)
registry.add(ModelAdapter(), mujoco.MjModel)
