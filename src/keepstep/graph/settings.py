"""Reading the settings of live objects: optimizer and scheduler values, configs, frozen weights."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keepstep.graph import live, registry, values
from keepstep.graph.adapter import (
    Adapter,
    ArrayAdapter,
    Children,
    CollectionAdapter,
    ContainerAdapter,
    CreatesSlots,
    DataAdapter,
    HasMembers,
    OptimizerAdapter,
    SettingsAdapter,
    StateAdapter,
    ValueAdapter,
    WatchesGradients,
    wrapped_optimizers,
)
from keepstep.graph.introspection import held_optimizers
from keepstep.manifest import paths
from keepstep.manifest.patterns import without_inner

# A list or dict with more items than this is assumed to hold data, not settings.
_MAX_ITEMS = 2000
_DEPTH = 8


@dataclass
class Settings:
    """The settings of the objects under a root, by path.

    Attributes:
        of_training: The settings of optimizers and schedulers, as text. Training changes some of
            them, such as a scheduled learning rate.
        of_configs: The values in config objects, as text.
        trainable: For each weight, whether it is trainable.
        begun: Whether an optimizer or a scheduler has already taken a step.
    """

    of_training: dict[str, str] = field(default_factory=dict)
    of_configs: dict[str, str] = field(default_factory=dict)
    trainable: dict[str, bool] = field(default_factory=dict)
    begun: bool = False


def read(root: object) -> Settings:
    """Read the settings under `root`. Unsupported objects are skipped: a save reports them."""
    found = Settings()
    for path, adapter, obj in objects(root):
        with contextlib.suppress(Exception):
            if isinstance(adapter, ArrayAdapter) and (role := adapter.view(obj).role):
                found.trainable[path] = role == "trainable"
            elif isinstance(adapter, OptimizerAdapter):
                _read_optimizer(found, adapter, obj, without_inner(path))
            elif isinstance(adapter, SettingsAdapter):
                found.of_configs.update(_texts(obj, path))
            elif isinstance(adapter, StateAdapter) and held_optimizers(obj):
                _read_scheduler(found, adapter, obj, path)
    return found


def weights(root: object) -> Iterator[tuple[str, ArrayAdapter, object]]:
    """Yield the path, the adapter and the object of each array under `root` that `read` visits."""
    for path, adapter, obj in objects(root):
        if isinstance(adapter, ArrayAdapter):
            yield path, adapter, obj


def watch_steps(root: object) -> None:
    """Make the optimizers under `root` record which gradients their steps use from now on."""
    for _, adapter, obj in objects(root):
        if isinstance(adapter, WatchesGradients):
            adapter.watch_steps(obj)


def objects(root: object) -> Iterator[tuple[str, Adapter, object]]:
    """Yield each object once, with its path in a save. No module's `state_dict` is called."""
    for path, adapter, obj, is_first in live.walk([("", root)], _expand, skip_errors=True):
        if is_first and not isinstance(adapter, ValueAdapter):
            yield path, adapter, obj


def _expand(adapter: Adapter, obj: object, path: str) -> live.Parts:
    if isinstance(adapter, ArrayAdapter | ValueAdapter):
        return []
    return live.extended_object(adapter, obj, path) + live.with_paths(
        _parts(adapter, obj), "", path
    )


def _parts(adapter: Adapter, obj: Any) -> Children:
    if isinstance(adapter, ContainerAdapter):
        return (
            []
            if isinstance(adapter, CollectionAdapter) and len(obj) > _MAX_ITEMS
            else adapter.children(obj)
        )
    if isinstance(adapter, OptimizerAdapter):
        return {paths.INNER_OPTIMIZERS: adapter.inner_optimizers(obj)}
    assert isinstance(adapter, StateAdapter)
    if adapter.kind != "module" and held_optimizers(obj):
        return {paths.INNER_OPTIMIZERS: wrapped_optimizers(adapter, obj, adapter.get_state(obj))}
    return adapter.members(obj) if isinstance(adapter, HasMembers) else {}


def _read_optimizer(found: Settings, adapter: OptimizerAdapter, obj: object, path: str) -> None:
    if adapter.optional:
        return
    if isinstance(adapter, CreatesSlots):
        variables = adapter.children(obj)
        found.begun |= _text(variables.get("iterations", 0)) != "0"
        if "learning_rate" in variables and (learning_rate := _text(variables["learning_rate"])):
            found.of_training[paths.join(path, "learning_rate")] = learning_rate
        return
    found.begun |= adapter.has_stepped(obj)
    for position, group in enumerate(adapter.groups(obj)):
        for below, text in _texts(group.settings, paths.join(path, f"param_groups/{position}")):
            found.of_training.setdefault(below, text)  # A wrapper's settings take precedence.


def _read_scheduler(found: Settings, adapter: StateAdapter, obj: object, path: str) -> None:
    state = adapter.get_state(obj)
    if adapter.kind != "module" and not wrapped_optimizers(adapter, obj, state):
        found.of_training.update(_texts(state, path))
        found.begun |= isinstance(state, dict) and state.get("last_epoch", 0) > 0


def _texts(value: object, path: str, depth: int = _DEPTH) -> Iterator[tuple[str, str]]:
    """Yield the path and text of each setting in a value. A list of plain values is one setting."""
    if (text := _text(value)) is not None:
        yield path, text
        return
    adapter = registry.adapter_for_class(type(value))
    if depth and isinstance(adapter, DataAdapter):
        _, segments, items = values.split(_parts(adapter, value), adapter.kind, path)
        for segment, item in zip(segments, items, strict=True):
            yield from _texts(item, paths.join(path, segment), depth - 1)


def _text(value: Any, *, nested: bool = False) -> str | None:
    """Format a scalar or a list of scalars, treating 1.0 as 1. Otherwise return `None`."""
    adapter = registry.adapter_for_class(type(value))
    if isinstance(adapter, ArrayAdapter):
        if adapter.view(value).shape != ():
            return None
        return _text(np.asarray(value.item() if hasattr(value, "item") else value.numpy()).item())
    if isinstance(value, int | float | np.number) and not isinstance(value, bool):
        return str(value).removesuffix(".0")
    if isinstance(adapter, ValueAdapter):
        return str(value) if not isinstance(value, frozenset) else None
    if nested or not isinstance(adapter, CollectionAdapter):
        return None
    children = _parts(adapter, value)
    if isinstance(children, dict):
        if all(type(key) is str for key in children):
            return None
        children = [part for pair in children.items() for part in pair]  # E.g. milestones.
    texts = [_text(child, nested=True) for child in children]
    return None if None in texts else f"[{', '.join(map(str, texts))}]"
