"""Adding up the sizes of the arrays under live objects, without reading or changing them.

One rank may do this alone, in the middle of training. So unlike a save, it calls no `state_dict`,
which may copy arrays or run a collective, and it leaves FSDP's gathered parameters as they are.
"""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from math import prod
from typing import Any

from keepstep.graph import registry, values
from keepstep.graph.adapter import (
    Adapter,
    ArrayAdapter,
    CodeAdapter,
    ContainerAdapter,
    HasMembers,
    OptimizerAdapter,
    RefusedError,
    ValueAdapter,
    View,
    extended_root,
)
from keepstep.manifest import dtypes, paths
from keepstep.manifest.schema import MAX_DEPTH
from keepstep.runtime.errors import UnsupportedError

# How many objects are looked at in all. Each top-level object may use half of those that are left.
_MOST_OBJECTS, _LEAST_OBJECTS = 60_000, 200


@dataclass
class Size:
    """What `measure_each` has found under one object.

    Attributes:
        arrays: The bytes of each distinct array, by `View.identity`. A sharded array counts whole.
        view: The object's own description, if it is an array.
        visited: How many objects were looked at.
        is_cut_short: Whether there were more objects than the limit allowed.
        has_unread_state: Whether there is state that only a call such as `state_dict` would show.
        refusal: The first reason why a save would fail, or `""` if none was found.
    """

    arrays: dict[Hashable, int] = field(default_factory=dict)
    view: View | None = None
    visited: int = 0
    is_cut_short: bool = False
    has_unread_state: bool = False
    refusal: str = ""


def measure_each(named: Sequence[tuple[str, object]]) -> list[Size]:
    """Measure each of some objects, in bounded time. An object's error is never raised."""
    found, left = {}, _MOST_OBJECTS
    # Optimizers come last, since some of TensorFlow's find only the weights that have been seen.
    for index in sorted(range(len(named)), key=lambda index: _is_optimizer(named[index][1])):
        found[index] = _measure(*named[index], limit=max(left // 2, _LEAST_OBJECTS))
        left -= found[index].visited
    return [found[index] for index in range(len(named))]


def _is_optimizer(obj: object) -> bool:
    return isinstance(registry.adapter_for_class(type(obj)), OptimizerAdapter)


def _measure(name: str, root: object, limit: int) -> Size:
    size = Size()
    # It holds the objects, so that no `id` is reused.
    seen: dict[int, object] = {}
    # Each object comes with its path, its depth, and whether it is in an optimizer's state.
    waiting = [(root, paths.spell(name), 0, False)]
    while waiting:
        obj, path, depth, in_optimizer = waiting.pop()
        size.visited += 1
        try:
            adapter, obj = _resolve(obj)
            if isinstance(adapter, CodeAdapter):
                raise RefusedError(adapter.refusal)
            if isinstance(adapter, ValueAdapter) or id(obj) in seen:
                continue
            seen[id(obj)] = obj
            if isinstance(adapter, ArrayAdapter):
                _add_array(size, adapter.view(obj), is_root=not depth)
            elif not isinstance(adapter, ContainerAdapter | OptimizerAdapter):
                size.has_unread_state = True
            elif depth >= MAX_DEPTH:
                raise RefusedError(f"it is nested more than {MAX_DEPTH} deep. Flatten it")
            else:
                room = max(limit - size.visited - len(waiting), 0)
                children = list(islice(_children(adapter, obj), room + 1))
                size.is_cut_short |= len(children) > room
                in_optimizer |= isinstance(adapter, OptimizerAdapter)
                for key, child in reversed(children[:room]):
                    segment = paths.spell(key if type(key) is str else values.encode(key, path))
                    waiting.append((child, paths.join(path, segment), depth + 1, in_optimizer))
        except (RefusedError, UnsupportedError) as error:
            # An optimizer's state may hold functions and helper objects, which a save accepts.
            if in_optimizer:
                size.has_unread_state = True
            elif not size.refusal:
                has_path = isinstance(error, UnsupportedError)
                size.refusal = str(error if has_path else registry.refusal(path, error))
        except Exception:  # The user's code has failed, or another thread has changed a container.
            size.has_unread_state = True
    return size


def _resolve(obj: object) -> tuple[Adapter, object]:
    adapter = registry.adapter_for_class(type(obj))
    # Resolving a PyTorch module reshards it, and resolving an optimizer may call its `state_dict`.
    return (adapter, obj) if isinstance(adapter, HasMembers) else adapter.resolve(obj)


def _add_array(size: Size, view: View, *, is_root: bool) -> None:
    if is_root:
        size.view = view
    if view.shape is not None:
        size.arrays[view.identity] = prod(view.shape) * dtypes.get(view.dtype).size
    if view.is_abstract:
        raise RefusedError("it has a shape but no values. Restore or initialise it first")


def _children(
    adapter: ContainerAdapter | OptimizerAdapter, obj: Any
) -> Iterator[tuple[object, object]]:
    if isinstance(adapter, ContainerAdapter):
        if (base := extended_root(adapter, obj)) is not None:
            yield "root", base
        # `children` would copy a replay buffer of any length. A pytree has adapters of its own.
        cls = type(obj)
        is_plain = cls in (dict, list, tuple, deque) and adapter is registry.adapter_for_class(cls)
        yield from _items(obj if is_plain else adapter.children(obj))
        return
    # The optimizer's `extras` are left out, since they may come from its `state_dict`.
    yield from (adapter.children(obj) | adapter.inner_optimizers(obj)).items()
    for group in adapter.groups(obj):
        yield from group.settings.items()
        for param in group.params:
            yield from adapter.slots(obj, param).items()


def _items(children: Any) -> Iterable[tuple[object, object]]:
    if isinstance(children, dict):
        return children.items()
    return ((str(index), child) for index, child in enumerate(children))
