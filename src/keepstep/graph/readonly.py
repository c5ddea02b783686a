"""A read-only view of live objects, which is all that the `checks` package may use.

Adapters can change objects, so nothing in this module returns an adapter. A check that needs a new
fact about an object gets a new function or method here.
"""

import functools
from collections.abc import Iterator, Mapping
from math import prod
from typing import Any, NamedTuple, Self

from keepstep.graph import array_samples, registry, sample
from keepstep.graph.adapter import (
    ArrayAdapter,
    CollectionAdapter,
    ContainerAdapter,
    ExtendsRoot,
    HidesGradients,
    InlineState,
    OptimizerAdapter,
    Proxy,
    RandomGenerator,
    RefusedError,
    SavesInnerObjects,
    SettingsAdapter,
    StateAdapter,
    Subtree,
    ValueAdapter,
    WatchesGradients,
    version_of,
)
from keepstep.graph.capture import Capture
from keepstep.graph.registry import HiddenDraws as HiddenDraws
from keepstep.manifest import boxes, dtypes, paths
from keepstep.runtime.errors import UnsupportedError

# What `ReadOnlyArray` raises for an array that its adapter does not support.
UNREADABLE_ARRAY_ERRORS = (UnsupportedError, RefusedError)
_MOST_SAMPLED = 10_000


class CapturedObject(NamedTuple):
    """A module, optimizer, dataclass or other stateful object that a save has captured.

    Attributes:
        obj: The live object.
        path: Its path in the checkpoint.
        state: What the save stores for it: its children, or its state dict.
        subject: The object whose attributes are saved. That is `obj` itself, unless `obj` is a
            proxy such as `keepstep.Attributes`.
        is_transparent: Whether `state` is saved in place of the object, with no node around it.
    """

    obj: object
    path: str
    state: object
    subject: object
    is_transparent: bool


class UnusedGradient(NamedTuple):
    """Evidence that the object at `path` has gradients that no optimizer step has used yet.

    Attributes:
        gradient: One of those gradients, or `None` if the framework keeps them out of reach.
    """

    path: str
    gradient: object


class ReadOnlyCapture:
    """The objects and arrays that one save has captured."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture

    @classmethod
    def of(cls, root: object, *, listing: bool = False) -> Self:
        """Capture the objects under `root` without saving them.

        Args:
            root: Anything that keepstep can track.
            listing: Also fill `objects_by_path`, and accept arrays that have no values yet.

        Raises:
            UnsupportedError: An object cannot be tracked.
        """
        capture = Capture(listing=listing, columns_except=None if listing else ())
        capture.walk(root)
        return cls(capture)

    @functools.cached_property
    def stateful_objects(self) -> list[CapturedObject]:
        """The stateful objects, in the order in which they were captured."""
        return [
            CapturedObject(
                obj,
                path,
                _with_excluded(adapter, obj, state) if isinstance(adapter, Proxy) else state,
                adapter.subject(obj) if isinstance(adapter, Proxy) else obj,
                isinstance(adapter, InlineState),
            )
            for adapter, obj, path, state in self._capture.holders
        ]

    @property
    def objects_by_path(self) -> Mapping[str, object]:
        """Every captured object by the first path to it, if `of` was called with `listing`."""
        return self._capture.objects or {}

    @property
    def root(self) -> object:
        """The `Checkpoint` or other object that was captured."""
        return self._capture.walked

    def named_objects(self) -> dict[str, object]:
        """The objects at the top, by the user's names for them. An unnamed root is `"root"`."""
        root = self.root
        named: dict[str, object] = {}
        while isinstance(adapter := registry.adapter_for_class(type(root)), ExtendsRoot):
            named |= _by_name(adapter.children(root))
            root = adapter.base(root)
        if isinstance(adapter, ContainerAdapter) and adapter.kind != "module":
            named |= _by_name(adapter.children(root))
        return named | {"root": named.get("root", root)}

    def has(self, obj: object) -> bool:
        """Whether this exact container, object or array was captured."""
        return self._capture.has(obj) or self.describes(obj)

    def describes(self, obj: object) -> bool:
        """Whether the save has all of an object's attributes, as part of an RL environment."""
        return id(obj) in self._inner_ids

    @functools.cached_property
    def _inner_ids(self) -> set[int]:
        return {
            key
            for adapter, _, _, state in self._capture.holders
            if isinstance(adapter, SavesInnerObjects)
            for key in adapter.inner_ids(state)
        }

    def index_of(self, array: object) -> int | None:
        """The index of the captured array that has the same memory as `array`, if there is one."""
        return self._capture.index_of(array)

    def array_origins(self) -> set[str]:
        """The `ArrayInfo.origin` values of the captured arrays, such as `"tensorflow"`."""
        return {info.origin for info in self._capture.arrays}

    def has_trainable_arrays(self) -> bool:
        """Whether there are trainable weights.

        JAX marks none, so any array of its floats counts.
        """
        return any(
            info.role == "trainable" or (info.origin == "jax" and "float" in info.dtype)
            for info in self._capture.arrays
        )

    def named_numbers(self) -> set[tuple[str, float]]:
        """Each captured number, with the last segment of its path."""
        return {
            (segment, value)
            for node in self._capture.nodes
            for segment, value in zip(paths.segments_of(node), node.values, strict=True)
            if isinstance(value, int | float)
        }

    @functools.cached_property
    def array_samples(self) -> set[object]:
        """The value that a `Sample` would hold for each of the first captured arrays."""
        return sample.of_arrays(met[:2] for met in self._capture.live[:_MOST_SAMPLED])

    def random_state_path(self) -> str | None:
        """The path of the first `keepstep.RandomState`, or `None` if none is tracked."""
        for captured in self._capture.holders:
            if (
                isinstance(captured.adapter, RandomGenerator)
                and captured.adapter.name == "RandomState"
            ):
                return captured.path
        return None

    def unused_gradients(self) -> Iterator[UnusedGradient]:
        """The objects that have gradients which no optimizer step has used yet.

        Each optimizer also starts to record its steps, so that a later call knows which gradients
        were used. That changes no value.
        """
        for adapter, obj, path, _ in self._capture.holders:
            if isinstance(adapter, WatchesGradients):
                tracked = (holder.obj for holder in self._capture.holders)
                gradient = adapter.unused_gradient(obj, tracked)
                adapter.watch_steps(obj)
                if gradient is not None:
                    yield UnusedGradient(path, gradient)
            elif isinstance(adapter, HidesGradients) and adapter.hides_gradients(obj):
                yield UnusedGradient(path, None)


def _with_excluded(adapter: Proxy, obj: object, state: Any) -> object:
    """Add the attributes that the user has excluded to a state, so that no check misses them."""
    return dict.fromkeys(adapter.excluded(obj)) | state


def _by_name(children: object) -> dict[str, object]:
    items = children.items() if isinstance(children, dict) else ()
    return {key: child for key, child in items if type(key) is str and key.isidentifier()}


class ReadOnlyArray:
    """One live array.

    Attributes:
        array: The array without any wrapper.
        is_dense: False for an array that is saved in several parts, such as a sparse tensor.
            The methods need a dense array.
        shape: The shape of a dense array, or `None` if the array has no values yet.
    """

    def __init__(self, array: object) -> None:
        adapter, resolved = registry.resolve(array, "")
        self.array: object = resolved
        self.is_dense = isinstance(adapter, ArrayAdapter)
        if isinstance(adapter, ArrayAdapter):
            self._adapter, self._view = adapter, adapter.view(resolved)
        self.shape = self._view.shape if self.is_dense and not self._view.is_abstract else None

    def all_bytes(self, max_copy_size: int) -> memoryview | None:
        """The array's bytes, or `None` if they are hard to reach or need too large a copy."""
        if (memory := self._view.memory) is not None:
            return memory.toreadonly()
        is_on_one_device = self._view.device and not self._view.is_sharded
        if self.shape is None or not (is_on_one_device or self._adapter.on_host(self.array)):
            return None
        size = prod(self.shape) * dtypes.get(self._view.dtype).size
        if size > max_copy_size:
            return None
        memory = memoryview(bytearray(size))
        self._adapter.read(self.array, boxes.whole(self.shape), memory)
        return memory

    def device_samples(self) -> bytes | None:
        """The bytes of a few values of an array on a device, or `None` for any other array."""
        if not self._view.device:
            return None
        return array_samples.read([(self._adapter, self.array, self._view)]).get(0)

    def version(self) -> int:
        """A number that changes with each in-place write, if the framework counts those."""
        return version_of(self._adapter, self.array)


def class_names(cls: type) -> list[str]:
    """The qualified names of a class and its bases, which identify it without an import."""
    return registry.mro_names(cls)


def has_adapter(cls: type) -> bool:
    """Whether keepstep knows how to save instances of a class."""
    return registry.knows(cls)


def is_container_or_optimizer(cls: type) -> bool:
    """Whether instances of a class are saved child by child, or as optimizers."""
    return isinstance(registry.adapter_for_class(cls), ContainerAdapter | OptimizerAdapter)


def adapter_class(cls: type) -> type:
    """The class of the adapter that saves instances of `cls`."""
    return type(registry.adapter_for_class(cls))


def is_module(cls: type) -> bool:
    """Whether a class is a module or a layer of any framework."""
    adapter = registry.adapter_for_class(cls)
    return isinstance(adapter, ContainerAdapter | StateAdapter) and adapter.kind == "module"


def has_named_fields(cls: type) -> bool:
    """Whether a class is a container with fixed fields: a module, a dataclass or a config."""
    adapter = registry.adapter_for_class(cls)
    return isinstance(adapter, ContainerAdapter) and (
        adapter.kind in ("module", "dataclass", "container") or isinstance(adapter, SettingsAdapter)
    )


def chooses_own_state(cls: type) -> bool:
    """Whether a class decides itself what is saved: an optimizer, or a `state_dict`-style class.

    Types that keepstep has a named adapter for, such as RNGs, do not count.
    """
    adapter = registry.adapter_for_class(cls)
    return isinstance(adapter, OptimizerAdapter) or (
        isinstance(adapter, StateAdapter) and not adapter.name
    )


def is_immutable_value(value: object) -> bool:
    """Whether a value is stored in the manifest itself, as a string or an enum member is."""
    return isinstance(registry.adapter_for_class(type(value)), ValueAdapter)


def is_array(value: object) -> bool:
    """Whether a value is an array, a tensor or a variable of any framework."""
    return isinstance(registry.adapter_for_class(type(value)), ArrayAdapter)


def is_resizable_container(value: object) -> bool:
    """Whether a value is a container whose length can vary, such as a list or a dict."""
    adapter = registry.adapter_for_class(type(value))
    return isinstance(adapter, CollectionAdapter)


def is_rng(value: object) -> bool:
    """Whether a value is a random number generator."""
    adapter = registry.adapter_for_class(type(value))
    return isinstance(adapter, RandomGenerator)


def rng_state(rng: object) -> object:
    """The state of a random number generator."""
    adapter = registry.adapter_for_class(type(rng))
    assert isinstance(adapter, StateAdapter)
    return adapter.get_state(rng)


def is_subtree(value: object) -> bool:
    """Whether a value is the part of a module's state dict that belongs to one submodule."""
    return type(value) is Subtree


def members(obj: object) -> Mapping[str, object]:
    """The parts that an object stores outside its attributes, such as a module's buffers."""
    return registry.members_of(obj)


def hidden_draws() -> dict[str, HiddenDraws]:
    """For each loaded framework with RNGs that cannot be saved, functions to detect their use."""
    loaded = list(registry.capabilities.items())
    return {name: found.hidden_draws for name, found in loaded if found.hidden_draws}
