"""Adapters for Python objects whose state is read and set in one piece, as by `state_dict`."""

import random
from types import ModuleType
from typing import Any, Protocol, TypedDict

import numpy as np

from keepstep.adapters.environments import EnvironmentAdapter
from keepstep.graph import registry, values
from keepstep.graph.adapter import (
    Adapter,
    CodeAdapter,
    MayBeOptimizer,
    RandomGenerator,
    RefusedError,
    StateAdapter,
)
from keepstep.graph.attributes import is_environment
from keepstep.graph.introspection import held_optimizers, is_code, optimizer_states
from keepstep.manifest import dtypes
from keepstep.manifest.paths import spell


def has_state_dict(obj: object) -> bool:
    """Whether an object or a class has both `state_dict` and `load_state_dict`."""
    return all(callable(getattr(obj, name, None)) for name in ("state_dict", "load_state_dict"))


class StateDictAdapter(MayBeOptimizer):
    """Handles any object that has `state_dict` and `load_state_dict`."""

    def get_state(self, obj: Any) -> Any:
        return obj.state_dict()

    def set_state(self, obj: Any, state: Any) -> None:
        obj.load_state_dict(state)

    def inner_optimizers(self, obj: Any, state: object) -> dict[str, object]:
        # A scheduler also holds an optimizer, but it is not a wrapper of that optimizer.
        wraps = hasattr(type(obj), "zero_grad") or optimizer_states(state)
        return held_optimizers(obj) if wraps else {}

    def parameters(self, obj: object) -> list[object]:
        groups = getattr(obj, "param_groups", None) if hasattr(type(obj), "zero_grad") else None
        if not isinstance(groups, list) or held_optimizers(obj):
            return []
        return [param for group in groups for param in group.get("params", ())]


STATE_DICT = StateDictAdapter()
_CODE, _ENVIRONMENT = CodeAdapter(), EnvironmentAdapter()


def has_get_state(cls: type) -> bool:
    """Whether a class has `get_state`, and a `set_state` that takes its result."""
    # Gymnasium's MuJoCo environments have a `set_state(qpos, qvel)`.
    code = getattr(getattr(cls, "set_state", None), "__code__", None)
    if code is not None and code.co_argcount - len(cls.set_state.__defaults__ or ()) > 2:  # type: ignore[attr-defined]
        return False
    return all(callable(getattr(cls, name, None)) for name in ("get_state", "set_state"))


class _HasGetState(Protocol):
    def get_state(self) -> object: ...

    def set_state(self, state: object, /) -> object: ...


class GetStateAdapter(StateAdapter):
    """Handles any object that has `get_state` and `set_state`."""

    def get_state(self, obj: _HasGetState) -> object:
        return obj.get_state()

    def set_state(self, obj: _HasGetState, state: object) -> None:
        obj.set_state(state)


_AGENT = "stable_baselines3.common.base_class.BaseAlgorithm"


class Unknown(Adapter):
    """The fallback for classes that have no adapter.

    It accepts code, such as a function, an RL environment, and an object that has `state_dict` and
    `load_state_dict` even though its class does not, such as a proxy. For anything else it raises
    an error.
    """

    def resolve(self, obj: object) -> tuple[Adapter, object]:
        if not isinstance(obj, type) and has_state_dict(obj):
            return STATE_DICT, obj
        if is_code(obj):
            return _CODE, obj
        if is_environment(type(obj)):
            return _ENVIRONMENT, obj
        cls: type = type(obj)
        name = cls.__qualname__
        if _AGENT in registry.mro_names(cls):
            raise RefusedError(
                f"it is a {name} of Stable-Baselines3. Train it with "
                "keepstep.integrations.sb3.learn, or track its parts, such as model.policy"
            )
        if hasattr(obj, "__iter__") and not isinstance(obj, type):
            hint = "If it yields batches, wrap it in keepstep.ResumableLoader. Otherwise track"
        else:
            hint = "Leave it out, or track"
        raise RefusedError(
            f"keepstep does not know how to save a {name}, and never pickles. {hint} its "
            "attributes with keepstep.Attributes(obj), give it state_dict and load_state_dict "
            "methods, or call keepstep.register_adapter for it"
        )


class SetAdapter(StateAdapter):
    """Handles sets of immutable values."""

    kind, name = "data", "set"

    def get_state(self, obj: set[object]) -> dict[str, list[object]]:
        return {"items": sorted(obj, key=lambda item: spell(values.encode(item, "a set")))}

    def set_state(self, obj: set[object], state: dict[str, list[object]]) -> None:
        items = self.create(state)
        obj.clear()
        obj.update(items)

    def create(self, state: dict[str, list[object]]) -> set[object]:
        return set(map(_hashable, state["items"]))


def _hashable(item: object) -> object:
    # A named tuple whose class is unknown is restored as a dict, which is not hashable.
    if isinstance(item, dict) or type(item) is tuple:
        return tuple(map(_hashable, item.values() if isinstance(item, dict) else item))
    return item


class BytearrayAdapter(StateAdapter):
    """Handles byte arrays, which are stored in a data file rather than in the manifest."""

    kind, name = "data", "bytearray"
    holds_user_arrays = False

    def get_state(self, obj: bytearray) -> dict[str, dtypes.Array]:
        return {"bytes": np.frombuffer(bytes(obj), np.uint8)}

    def set_state(self, obj: bytearray, state: dict[str, dtypes.Array]) -> None:
        obj[:] = self.create(state)

    def create(self, state: dict[str, dtypes.Array]) -> bytearray:
        return bytearray(np.asarray(state["bytes"]).tobytes())


class _RandomState(TypedDict):
    version: int
    words: dtypes.Array
    gauss: float | None


def _as_dict(state: tuple[Any, ...]) -> _RandomState:
    """Convert the result of `Random.getstate` to the form that is stored."""
    version, words, gauss = state
    return {"version": version, "words": np.array(words, np.uint32), "gauss": gauss}


def _as_tuple(state: _RandomState) -> tuple[object, ...]:
    """Convert a stored state to the form that `Random.setstate` takes."""
    gauss = None if state["gauss"] is None else float(state["gauss"])  # `setstate` takes anything.
    return state["version"], tuple(np.asarray(state["words"]).tolist()), gauss


class RandomAdapter(RandomGenerator):
    """Handles `random.Random`."""

    name, holds_user_arrays = "random", False

    def resolve(self, obj: random.Random) -> tuple[Adapter, object]:
        if isinstance(obj, random.SystemRandom):
            raise RefusedError("a SystemRandom has no state to save. Use random.Random")
        return self, obj

    def get_state(self, obj: random.Random) -> _RandomState:
        return _as_dict(obj.getstate())

    def set_state(self, obj: random.Random, state: _RandomState) -> None:
        obj.setstate(_as_tuple(state))

    def reseed(self, obj: random.Random, seed: int) -> None:
        obj.seed(seed)

    def create(self, state: _RandomState) -> random.Random:
        generator = random.Random(0)
        self.set_state(generator, state)
        return generator


class GlobalRandom:
    """The RNG behind the functions of `random`. It implements `GlobalGenerator`."""

    def get_state(self) -> _RandomState:
        return _as_dict(random.getstate())

    def set_state(self, state: _RandomState) -> None:
        random.setstate(_as_tuple(state))

    def draw(self) -> int:
        return random.getrandbits(63)

    def seed(self, seed: int) -> None:
        random.seed(seed)

    def seeded_state(self) -> tuple[object, ...]:
        return random.getstate()

    def set_seeded_state(self, state: tuple[object, ...]) -> None:
        random.setstate(state)


def builtin_optimizer_name(obj: object, *namespaces: ModuleType) -> str:
    """Return the name of the framework's optimizer class that `obj` derives from, or `""`.

    For example, a user's subclass of `torch.optim.SGD` gives `"SGD"`. Only classes that one of
    `namespaces` exports count, and the root class `Optimizer` does not. If several remain, the one
    nearest to the root is chosen.
    """
    names = [
        cls.__name__
        for cls in type(obj).__mro__
        if any(getattr(namespace, cls.__name__, None) is cls for namespace in namespaces)
        and cls.__name__ != "Optimizer"
    ]
    return names[-1] if names else ""
