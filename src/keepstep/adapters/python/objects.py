"""Python objects that give and take their state whole."""

import random
from typing import Any

import numpy as np

from keepstep.graph import values
from keepstep.graph.adapter import (
    Adapter,
    CodeAdapter,
    CreatesFromState,
    MayBeOptimizer,
    RandomGenerator,
    RefusedError,
    StateAdapter,
)
from keepstep.graph.attributes import held_optimizers, is_code, optimizer_states
from keepstep.manifest.paths import spell


def has_state_dict(obj: object) -> bool:
    """Whether an object, or a class, has both methods of the `state_dict` convention."""
    return all(callable(getattr(obj, name, None)) for name in ("state_dict", "load_state_dict"))


class StateDictAdapter(MayBeOptimizer):
    """Anything with `state_dict` and `load_state_dict`."""

    def get_state(self, obj: Any) -> Any:
        return obj.state_dict()

    def set_state(self, obj: Any, state: Any) -> None:
        obj.load_state_dict(state)

    def inner_optimizers(self, obj: Any, state: Any) -> dict[str, Any]:
        # A scheduler holds an optimizer too, but does not stand in for it.
        wraps = hasattr(type(obj), "zero_grad") or optimizer_states(state)
        return held_optimizers(obj) if wraps else {}

    def parameters(self, obj: Any) -> list[Any]:
        groups = getattr(obj, "param_groups", None) if hasattr(type(obj), "zero_grad") else None
        if not isinstance(groups, list) or held_optimizers(obj):
            return []
        return [param for group in groups for param in group.get("params", ())]


STATE_DICT = StateDictAdapter()
_CODE = CodeAdapter()


def has_get_state(cls: type) -> bool:
    """Whether a class has both `get_state` and `set_state`."""
    return all(callable(getattr(cls, name, None)) for name in ("get_state", "set_state"))


class GetStateAdapter(StateAdapter):
    """Anything with `get_state` and `set_state`."""

    def get_state(self, obj: Any) -> Any:
        return obj.get_state()

    def set_state(self, obj: Any, state: Any) -> None:
        obj.set_state(state)


class Unknown(Adapter):
    """The last resort: a proxy may have the methods that its class lacks."""

    def resolve(self, obj: Any) -> tuple[Adapter, Any]:
        if not isinstance(obj, type) and has_state_dict(obj):
            return STATE_DICT, obj
        if is_code(obj):
            return _CODE, obj
        name = type(obj).__qualname__
        if hasattr(obj, "__iter__") and not isinstance(obj, type):
            hint = "If it gives batches, wrap it in keepstep.ResumableLoader. Otherwise track"
        else:
            hint = "Leave it out, or track"
        raise RefusedError(
            f"keepstep does not know how to save a {name}, and never pickles. {hint} its "
            "attributes with keepstep.Attributes(obj), give it state_dict and load_state_dict "
            "methods, or call keepstep.register_adapter for it"
        )


class SetAdapter(CreatesFromState):
    """Sets of values."""

    kind, name = "data", "set"

    def get_state(self, obj: Any) -> Any:
        return {"items": sorted(obj, key=lambda item: spell(values.encode(item, "a set")))}

    def set_state(self, obj: Any, state: Any) -> None:
        items = self.create(state)
        obj.clear()
        obj.update(items)

    def create(self, state: Any) -> Any:
        return set(map(_hashable, state["items"]))


def _hashable(item: Any) -> Any:
    # A named tuple without its class comes back as a dict.
    if isinstance(item, dict) or type(item) is tuple:
        return tuple(map(_hashable, item.values() if isinstance(item, dict) else item))
    return item


class BytearrayAdapter(CreatesFromState):
    """Byte arrays, which go into a data file."""

    kind, name = "data", "bytearray"
    holds_user_arrays = False

    def get_state(self, obj: Any) -> Any:
        return {"bytes": np.frombuffer(bytes(obj), np.uint8)}

    def set_state(self, obj: Any, state: Any) -> None:
        obj[:] = self.create(state)

    def create(self, state: Any) -> Any:
        return bytearray(np.asarray(state["bytes"]).tobytes())


class RandomAdapter(RandomGenerator, CreatesFromState):
    """`random.Random`."""

    name, holds_user_arrays = "random", False

    def resolve(self, obj: Any) -> tuple[Adapter, Any]:
        if isinstance(obj, random.SystemRandom):
            raise RefusedError("a SystemRandom has no state to save. Use random.Random")
        return self, obj

    def get_state(self, obj: Any) -> Any:
        version, words, gauss = obj.getstate()
        return {"version": version, "words": np.array(words, np.uint32), "gauss": gauss}

    def set_state(self, obj: Any, state: Any) -> None:
        obj.setstate((state["version"], tuple(np.asarray(state["words"]).tolist()), state["gauss"]))

    def reseed(self, obj: Any, seed: int) -> None:
        obj.seed(seed)

    def create(self, state: Any) -> Any:
        generator = random.Random(0)
        self.set_state(generator, state)
        return generator


class GlobalRandom:
    """The generator behind the functions of `random`. See `GlobalGenerator`."""

    def get_state(self) -> Any:
        return RandomAdapter().get_state(random)

    def set_state(self, state: Any) -> None:
        RandomAdapter().set_state(random, state)

    def draw(self) -> int:
        return random.getrandbits(63)

    def seed(self, seed: int) -> None:
        random.seed(seed)

    def host_state(self) -> Any:
        return random.getstate()

    def set_host_state(self, state: Any) -> None:
        random.setstate(state)


def stock_class(obj: Any, *namespaces: Any) -> str:
    """The name of an optimizer's most basic class, but for the root, that a framework exports."""
    names = [
        cls.__name__
        for cls in type(obj).__mro__
        if any(getattr(namespace, cls.__name__, None) is cls for namespace in namespaces)
        and cls.__name__ != "Optimizer"
    ]
    return names[-1] if names else ""
