"""Which attributes of an object are tracked, under `Attributes` and in an RL environment."""

import functools
import inspect
from typing import Any

from keepstep.graph import registry
from keepstep.graph.framework_attributes import internal_names
from keepstep.graph.introspection import attributes_of, is_code, is_standard

_ENVIRONMENTS = frozenset(
    {
        "gymnasium.core.Env",
        "gymnasium.vector.vector_env.VectorEnv",
        "gymnasium.spaces.space.Space",
        "stable_baselines3.common.vec_env.base_vec_env.VecEnv",
    }
)


def tracked_attributes(obj: object) -> dict[str, Any]:
    """Return an object's attributes, except functions and a framework's internal ones."""
    cls: type = type(obj)
    internal = internal_names(cls)
    return {
        name: value
        for name, value in attributes_of(obj).items()
        if not is_code(value) and not (internal and internal.match(name))
    }


def accepts_attribute(obj: object, name: object) -> bool:
    """Whether a name from a checkpoint can be set, without hiding a method or running any code."""
    if not isinstance(name, str) or name.startswith("__"):
        return False
    of_class = getattr(type(obj), name, None)
    is_slot = inspect.ismemberdescriptor(of_class)
    return (is_slot or not hasattr(of_class, "__get__")) and not is_code(
        attributes_of(obj).get(name, of_class)
    )


def is_environment(cls: type) -> bool:
    """Whether a class is an environment or a space of Gymnasium or Stable-Baselines3."""
    return _has_environment_base(cls)


@functools.lru_cache(maxsize=4096)
def _has_environment_base(cls: type) -> bool:
    return not _ENVIRONMENTS.isdisjoint(registry.mro_names(cls))


def is_plain(obj: object) -> bool:
    """Whether an object has no adapter, and keeps all of its state in its attributes."""
    cls: type = type(obj)
    return (
        not registry.knows(cls)
        and _is_written_in_python(cls)
        and not (is_code(obj) or hasattr(obj, "state_dict"))
    )


@functools.lru_cache(maxsize=4096)
def _is_written_in_python(cls: type) -> bool:
    """Whether a class is not from the standard library, and has no base with hidden fields."""
    constructors = [vars(base)["__new__"] for base in cls.__mro__[:-1] if "__new__" in vars(base)]
    has_attributes = bool(cls.__dictoffset__) or hasattr(cls, "__slots__")
    return (
        has_attributes
        and not is_standard(cls)
        and all(isinstance(new, staticmethod) for new in constructors)
    )
