"""Adds the objects that a model brings along, such as an engine's optimizer, beside that model.

`Checkpoint(model=engine)` then has the layout of `Checkpoint(model=, optimizer=, scheduler=)`, so
either restores from the other's files, and `model` holds nothing but weights.
"""

from typing import Any

from keepstep.graph import registry
from keepstep.graph.adapter import Children, HasCompanions, RefusedError
from keepstep.manifest import paths
from keepstep.runtime.errors import UnsupportedError

# The classes whose adapters are `HasCompanions`. Without any, a walk does not look for them.
classes: list[type] = []


def added(children: Children, path: str) -> Children:
    """Return a container's children, with the companions of any of them that has some.

    A companion that is already a child is not added. If its name is taken, or if several children
    have companions, the name starts with that of its model, as in `actor_optimizer`.
    """
    if not classes:
        return children
    pairs = children.items() if isinstance(children, dict) else enumerate(children)
    models = {key: child for key, child in pairs if isinstance(child, tuple(classes))}
    if not models:
        return children
    brought = {key: _of(model, paths.join(path, str(key))) for key, model in models.items()}
    if not isinstance(children, dict) or not all(type(key) is str for key in models):
        refuse_unnamed(next(iter(models.values())), path)
        return children
    result, held = children.copy(), set(map(_identity, children.values()))
    for key, companions in brought.items():
        for name, companion in companions.items():
            if _identity(companion) not in held:
                held.add(_identity(companion))
                is_free = name not in children and sum(map(bool, brought.values())) == 1
                result[name if is_free else f"{key}_{name}"] = companion
    return result


def refuse_unnamed(obj: object, path: str) -> None:
    """Raise if an object has companions, since it is where they cannot be put beside it."""
    if isinstance(obj, tuple(classes)) and _of(obj, path):
        cause = f"a {type(obj).__name__} needs a name, as in Checkpoint(model=...)"
        raise registry.refusal(path, cause)


def _of(model: Any, path: str) -> dict[str, object]:
    adapter = registry.adapter_for_class(type(model))
    try:
        return adapter.companions(model) if isinstance(adapter, HasCompanions) else {}
    except RefusedError as error:
        raise registry.refusal(path, error) from None


def _identity(obj: object) -> int:
    try:
        return id(registry.resolve(obj, "")[1])
    except UnsupportedError:  # The walk reports that, with the path.
        return id(obj)
