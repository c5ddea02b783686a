"""Which adapter serves which type, and what else a framework can offer."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from keepstep.graph.adapter import (
    Adapter,
    ArrayAdapter,
    ContainerAdapter,
    HasMembers,
    OptimizerAdapter,
    RefusedError,
    StateAdapter,
    ValueAdapter,
)
from keepstep.ranks.world import World
from keepstep.runtime.errors import UnsupportedError, printable

# Takes new variables by name, and whether it is fine if none of them was saved.
Deliver = Callable[[dict[str, Any], bool], None]


class GlobalGenerator(Protocol):
    """A random generator that belongs to the process rather than to an object."""

    def get_state(self) -> Any:
        """The state, as trackable data, or `None` if the generator has not been made yet."""

    def set_state(self, state: Any) -> None:
        """Put back what `get_state` gave."""

    def draw(self) -> int:
        """Draw a seed for some other stream."""

    def seed(self, seed: int) -> None:
        """Start the stream for a 64-bit seed, on the host only."""

    def host_state(self) -> Any:
        """Just what `seed` changes, as cheaply as it can be had."""

    def set_host_state(self, state: Any) -> None:
        """Put back what `host_state` gave."""


class SavedOnly:
    """The base of a `GlobalGenerator` that is not seeded for each batch of a loader.

    Its state is on a device, where a forked worker must not touch it.
    """

    def draw(self) -> int:
        """There is no stream to seed."""
        return 0

    def seed(self, seed: int) -> None:
        """It is left alone."""

    def host_state(self) -> None:
        """There is none."""

    def set_host_state(self, state: None) -> None:
        """There is none."""


@dataclass
class HiddenDraws:
    """Ways to notice draws from random streams that a framework gives no way to save.

    Attributes:
        seeding: Gives an object that is replaced each time that the streams are seeded.
        eager_mark: Gives a value that changes with each draw outside a traced function.
        functions: Gives the names of the traced functions that draw, and use a tracked array.
            It is given a test of whether an array is tracked.
    """

    seeding: Callable[[], object]
    eager_mark: Callable[[], object]
    functions: Callable[[Callable[[object], bool]], list[str]]


@dataclass
class Capabilities:
    """The optional parts of a framework's support.

    Attributes:
        watch: Called with whether any value is pending, to add or remove hooks.
        on_create: Gives a block in which new variables are passed, by name, to a function.
        world: Gives the job's processes, or those of one of its groups, if there are several.
        run_ops: For variables that live in a session. Puts restored values there, and then
            initialises the others among the objects that its argument gives.
        out_of_memory: Tells whether an error is the framework's way to say that memory ran out.
        hidden_draws: For a framework with random streams that cannot be saved.
        tell: Warns of what had to wait until a save or a restore was over.
    """

    generator: GlobalGenerator | None = None
    watch: Callable[[bool], None] | None = None
    on_create: Callable[[Deliver], AbstractContextManager[None]] | None = None
    world: Callable[[Any], World | None] | None = None
    run_ops: Callable[[Callable[[], Iterable[Any]]], None] | None = None
    out_of_memory: Callable[[BaseException], bool] | None = None
    hidden_draws: HiddenDraws | None = None
    tell: Callable[[], None] | None = None


_SHAPES = (ValueAdapter, ArrayAdapter, ContainerAdapter, StateAdapter, OptimizerAdapter)

_by_class: dict[type, Adapter] = {}
_by_rule: list[tuple[Callable[[type], bool], Adapter]] = []
_by_name: dict[str, Adapter] = {}
_unloaded: dict[str, Callable[[], object]] = {}
_found: dict[type, Adapter] = {}

classes: dict[str, type] = {}
# Classes that checkpoints know by another name than that of their module.
stored_names: dict[type, str] = {}
capabilities: dict[str, Capabilities] = {}


def register_adapter(type: type, adapter: Adapter | None = None) -> None:
    """Teach keepstep a type, and its subclasses.

    Args:
        type: The class. A later call for the same class replaces this one.
        adapter: An instance of a `StateAdapter` or `ContainerAdapter` subclass. Leave it out
            for a dataclass that has to come back where no live object shows its class, such
            as in a list that starts empty.

    Raises:
        TypeError: The first argument is no class, or the second no such instance.

    Examples:
        >>> import dataclasses
        >>> @dataclasses.dataclass
        ... class Episode:
        ...     reward: float
        >>> keepstep.register_adapter(Episode)
        >>> ckpt = keepstep.Checkpoint(seen=[])
        >>> status = ckpt.restore(keepstep.save("runs/seen", {"seen": [Episode(0.5)]}))
        >>> ckpt.seen
        [Episode(reward=0.5)]
    """
    if not isinstance(type, _CLASS):
        raise TypeError(f"register_adapter takes a class first, not {type!r}.")
    if adapter is not None and not isinstance(adapter, _SHAPES):
        raise TypeError(
            f"The adapter for {type.__name__} must be an instance of a subclass of "
            f"keepstep.StateAdapter or keepstep.ContainerAdapter, not {adapter!r}."
        )
    _load_frameworks_of(type)
    classes[class_name(type)] = type
    if adapter is not None:
        add(adapter, type)


_CLASS = type


def add(adapter: Adapter, *types: type, names: tuple[str, ...] = ()) -> None:
    """Register an adapter for some classes, and under the names that it stores."""
    _by_class.update(dict.fromkeys(types, adapter))
    _by_name.update(dict.fromkeys(names, adapter))
    _found.clear()


def add_rule(
    adapter: Adapter, rule: Callable[[type], bool], *names: str, first: bool = False
) -> None:
    """Register an adapter for what no class covers. Earlier rules win."""
    _by_rule.insert(0 if first else len(_by_rule), (rule, adapter))
    add(adapter, names=names)


def add_framework(package: str, load: Callable[[], object]) -> None:
    """Call `load` when the first object of that package, or its name in a file, is met."""
    _unloaded[package] = load


def load_imported_frameworks() -> None:
    """Load the adapters of every framework that the program has imported."""
    for package in list(_unloaded):
        if sys.modules.get(package) is not None:
            _load(package)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error says that the host or a device has run out of memory."""
    tests = (found.out_of_memory for found in list(capabilities.values()))
    return isinstance(error, MemoryError) or any(test(error) for test in tests if test)


def tell() -> None:
    """Have the frameworks give the warnings that they have held back."""
    for found in list(capabilities.values()):
        if found.tell is not None:
            found.tell()


def class_name(cls: type) -> str:
    """The name under which a class is noted in a manifest."""
    return stored_names.get(cls) or printable(f"{cls.__module__}.{cls.__qualname__}")


def lineage(cls: type) -> list[str]:
    """The `class_name` of a class and of each of its bases, to know it without importing it."""
    return [class_name(base) for base in cls.__mro__]


def subclasses(cls: type) -> Iterator[type]:
    """All classes that derive from one, of those that the program has defined."""
    direct: list[type] = type.__subclasses__(cls)
    for subclass in direct:
        yield subclass
        yield from subclasses(subclass)


def resolve(obj: Any, path: str) -> tuple[Adapter, Any]:
    """The adapter for an object, and the object without any wrappers."""
    try:
        return (_found.get(type(obj)) or _search(type(obj))).resolve(obj)
    except RefusedError as error:
        raise refusal(path, error) from None


def array_adapter(array: Any) -> ArrayAdapter:
    """The adapter for what is known to be a plain array."""
    adapter = adapter_for_class(type(array))
    assert isinstance(adapter, ArrayAdapter)
    return adapter


def adapter_for_class(cls: type) -> Adapter:
    """The adapter that is first asked about objects of a class."""
    return _found.get(cls) or _search(cls)


def members_of(obj: object) -> dict[str, Any]:
    """Return the parts that an object keeps outside its attributes. See `HasMembers`."""
    adapter = adapter_for_class(type(obj))
    return adapter.members(obj) if isinstance(adapter, HasMembers) else {}


def knows(cls: type) -> bool:
    """Whether there is an adapter for a class."""
    return adapter_for_class(cls) is not _by_rule[-1][1]


def is_registered(cls: type) -> bool:
    """Whether a class has an adapter by its name or a base's, and not by a rule."""
    return any(base in _by_class for base in cls.__mro__)


def refusal(path: str, cause: object) -> UnsupportedError:
    """The error for an object that cannot be tracked."""
    return UnsupportedError(f"Cannot track {repr(path) if path else 'the root'}: {cause}.")


def named(name: str) -> Adapter | None:
    """The adapter that stored a name. Only a built-in framework is ever loaded for it."""
    if name not in _by_name:
        package = name.partition(".")[0]
        try:
            _load(package)
        except ImportError as error:
            raise UnsupportedError(
                f"This needs {package}, which cannot be imported ({error}). Install keepstep "
                f"with its '{package}' extra, or read the values with keepstep.load(path)."
            ) from error
    return _by_name.get(name)


def _load(package: str) -> None:
    if (load := _unloaded.get(package)) is not None:
        load()
        _unloaded.pop(package, None)


def _load_frameworks_of(cls: type) -> None:
    for base in cls.__mro__:
        for package in itertools.accumulate(str(base.__module__).split("."), "{}.{}".format):
            _load(package)


def _search(cls: type) -> Adapter:
    _load_frameworks_of(cls)
    adapter = next((_by_class[base] for base in cls.__mro__ if base in _by_class), None)
    if adapter is None:
        if cls.__module__ != "builtins":
            load_imported_frameworks()  # One may have a rule for classes that are not its own.
        adapter = next(adapter for rule, adapter in _by_rule if rule(cls))
    _found[cls] = adapter
    return adapter
