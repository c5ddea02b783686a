"""Helper objects in the optimizers' state dicts, such as GaLore's projector.

Lightning reads a checkpoint before it has made its optimizers. So each helper is stored as a dict
of its attributes, with the name of its class.
"""

from collections.abc import Callable
from typing import Any

import torch

from keepstep import MismatchError, UnsupportedError
from keepstep.expert import attributes_of, helpers, registry

_CLASS = "_keepstep_class"


def pack(states: Any) -> Any:
    """The state dicts, with a dict in the place of each helper."""
    classes = _classes()

    def as_dict(part: Any, convert: Callable[[Any], Any]) -> Any:
        if not (helpers.is_candidate(part) and classes.allows(type(part))):
            return part
        held = attributes_of(part)
        if any(isinstance(value, torch.nn.Parameter) for value in held.values()):
            raise UnsupportedError(
                f"The {type(part).__name__} in an optimizer's state holds a parameter, of which a "
                "resumed run would give it only a copy. Pass it the parameter at each step instead."
            )
        return {_CLASS: registry.class_name(type(part))} | convert(held)

    return _converted(states, as_dict, {})


def unpack(states: Any) -> Any:
    """Undo `pack`."""
    classes = _classes()

    def as_object(part: Any, convert: Callable[[Any], Any]) -> Any:
        if not (type(part) is dict and _CLASS in part):
            return part
        if (cls := classes.find(str(part[_CLASS]))) is None:
            raise MismatchError(
                f"The saved optimizer holds a {part[_CLASS]}, and that class cannot be found. "
                "Import the optimizer's module before calling fit."
            )
        helper = helpers.ADAPTER.create(None, cls, {}, {})
        helpers.ADAPTER.update(helper, convert({k: v for k, v in part.items() if k != _CLASS}))
        return helper

    return _converted(states, as_object, {})


def _classes() -> helpers.HelperClasses:
    return helpers.HelperClasses(registry.subclasses(torch.optim.Optimizer))


def _converted(part: Any, change: Callable[..., Any], done: dict[int, tuple[Any, Any]]) -> Any:
    """A tree with `change` applied to each of its parts. What was shared stays shared."""
    if id(part) not in done:
        new = change(part, lambda inner: _converted(inner, change, done))
        if new is part and type(part) is dict:
            new = {key: _converted(item, change, done) for key, item in part.items()}
        elif new is part and type(part) in (list, tuple):
            new = type(part)(_converted(item, change, done) for item in part)
        done[id(part)] = part, new
    return done[id(part)][1]
