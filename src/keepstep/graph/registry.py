"""The process's table of adapters by type, and of what else each framework supports."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from keepstep.graph.adapter import (
    Adapter,
    ArrayAdapter,
    BulkArrays,
    BulkRecords,
    ContainerAdapter,
    HasMembers,
    OptimizerAdapter,
    RefusedError,
    StateAdapter,
    ValueAdapter,
)
from keepstep.ranks.world import World
from keepstep.runtime.errors import UnsupportedError, printable

# A callback that restores newly created variables. It takes them by name, and a flag that says
# whether it is acceptable that none of them was saved.
Deliver = Callable[[dict[str, Any], bool], None]


class GlobalGenerator(Protocol):
    """A process-wide RNG, such as the one behind `torch.rand`."""

    def get_state(self) -> object:
        """Return the state as trackable data, or `None` if the RNG does not exist yet."""

    def set_state(self, state: Any) -> None:
        """Load what `get_state` returned."""

    def draw(self) -> int:
        """Draw a number to seed another RNG with."""

    def seed(self, seed: int) -> None:
        """Seed the RNG with a 64-bit number. That includes the RNG of the device in use."""

    def seeded_state(self) -> object:
        """Return only the state that `seed` changes, as cheaply as possible."""

    def set_seeded_state(self, state: Any) -> None:
        """Load what `seeded_state` returned."""


class SavedOnly:
    """A base for a `GlobalGenerator` that is saved, but not seeded for each batch of a loader.

    Such an RNG's state is on a device, where a forked worker must not touch it.
    """

    def draw(self) -> int:
        """Return 0, without drawing."""
        return 0

    def seed(self, seed: int) -> None:
        """Do nothing."""

    def seeded_state(self) -> None:
        """Return `None`, since `seed` changes nothing."""

    def set_seeded_state(self, state: None) -> None:
        """Do nothing."""


@dataclass
class HiddenDraws:
    """Functions that detect draws from RNGs whose state a framework cannot save.

    Attributes:
        seeding: Returns an object that is replaced each time the RNGs are seeded.
        eager_mark: Returns a value that changes with each draw outside a traced function.
        functions: Returns the names of the traced functions that draw numbers and use a tracked
            array. Its argument tests whether an array is tracked.
    """

    seeding: Callable[[], object]
    eager_mark: Callable[[], object]
    functions: Callable[[Callable[[object], bool]], list[str]]


@dataclass
class Capabilities:
    """The optional parts of a framework's support.

    Attributes:
        before_walk: Called before a save or a restore looks at the live objects.
        after_capture: Called with a save's `Capture`, and whether other ranks take part in the
            save. It may refuse the save, or add facts about the arrays.
        end_step: Called after each training step, and so at any point where a save might happen.
        watch: Installs the hooks that deliver pending values when given `True`, and else removes
            them.
        on_create: Returns a context manager in which new variables are passed to a function, by
            name.
        world: Returns the job's processes, or those of one process group, or `None` for one
            process.
        run_ops: For variables that live in a session: writes the restored values to the session,
            then initializes the other variables among the objects that its argument returns.
        add_to_graph: While a function is traced, adds an op that saves each time that it runs. It
            takes the function that saves, what that saves, and its arguments and keywords.
        out_of_memory: Returns whether an error is the framework's out-of-memory error.
        hidden_draws: Set for a framework with RNGs that cannot be saved.
        issue_deferred_warnings: Issues the warnings that had to wait until the end of a save or a
            restore.
    """

    generator: GlobalGenerator | None = None
    before_walk: Callable[[], None] | None = None
    after_capture: Callable[[Any, bool], None] | None = None
    end_step: Callable[[], None] | None = None
    watch: Callable[[bool], None] | None = None
    on_create: Callable[[Deliver], AbstractContextManager[None]] | None = None
    world: Callable[[Any], World | None] | None = None
    run_ops: Callable[[Callable[[], Iterable[Any]]], None] | None = None
    add_to_graph: Callable[..., Any] | None = None
    out_of_memory: Callable[[BaseException], bool] | None = None
    hidden_draws: HiddenDraws | None = None
    issue_deferred_warnings: Callable[[], None] | None = None


_SHAPES = (ValueAdapter, ArrayAdapter, ContainerAdapter, StateAdapter, OptimizerAdapter)

_by_class: dict[type, Adapter] = {}
_by_rule: list[tuple[Callable[[type], bool], Adapter]] = []
_by_name: dict[str, Adapter] = {}
_unloaded: dict[str, Callable[[], object]] = {}
_eager: list[str] = []
_found: dict[type, Adapter] = {}

classes: dict[str, type] = {}
# The stored names of classes that have moved since checkpoints first recorded them.
stored_names: dict[type, str] = {}
capabilities: dict[str, Capabilities] = {}
# What can be stored as columns: arrays by their exact class, and records by their adapter's.
bulk_arrays: dict[type, BulkArrays] = {}
bulk_records: dict[type[Adapter], BulkRecords] = {}
# Each returns a context manager in which a restore changes the live objects. It takes the arrays
# that the restore fills, and whether the restore calls a `load_state_dict` of the user's.
restore_watchers: list[Callable[[Sequence[object], bool], AbstractContextManager[None]]] = []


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
    """Register an adapter for some classes, and for the type `names` it writes to manifests."""
    _by_class.update(dict.fromkeys(types, adapter))
    _by_name.update(dict.fromkeys(names, adapter))
    _found.clear()


def add_rule(
    adapter: Adapter, rule: Callable[[type], bool], *names: str, first: bool = False
) -> None:
    """Register an adapter for the classes that pass `rule` and have no adapter of their own.

    Rules are tried in the order of registration, and `first` puts this one at the front. `names` is
    as in `add`.
    """
    _by_rule.insert(0 if first else len(_by_rule), (rule, adapter))
    add(adapter, names=names)


def add_framework(package: str, load: Callable[[], object], *, eager: bool = False) -> None:
    """Register a function that loads a package's adapters when they are first needed.

    That is when keepstep sees one of the package's classes, or one of its type names in a
    checkpoint. An `eager` package is loaded as soon as the program has imported it, because it
    changes how another package's objects must be saved.
    """
    _unloaded[package] = load
    if eager:
        _eager.append(package)


def load_imported_frameworks() -> None:
    """Load the adapters of every framework that the program has imported."""
    for package in list(_unloaded):
        if sys.modules.get(package) is not None:
            _load(package)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error says that the host or a device has run out of memory."""
    tests = (found.out_of_memory for found in list(capabilities.values()))
    return isinstance(error, MemoryError) or any(test(error) for test in tests if test)


def load_eager_frameworks() -> None:
    """Load the adapters of each eager package that the program has imported."""
    for package in _eager:
        if sys.modules.get(package) is not None:
            _load(package)


def before_walk() -> None:
    """Tell the frameworks' adapters that the live objects are about to be looked at."""
    load_eager_frameworks()
    for found in list(capabilities.values()):
        if found.before_walk is not None:
            found.before_walk()


def after_capture(capture: object, has_other_ranks: bool) -> None:
    """Let the frameworks' adapters inspect what a save has captured."""
    for found in list(capabilities.values()):
        if found.after_capture is not None:
            found.after_capture(capture, has_other_ranks)


@contextmanager
def around_restore(filled: Sequence[object], has_user_loads: bool) -> Iterator[None]:
    """Let each library update what it has derived from the weights that a restore changes."""
    with ExitStack() as stack:
        for watch in restore_watchers:
            stack.enter_context(watch(filled, has_user_loads))
        yield


def end_step() -> None:
    """Tell the frameworks' adapters that a training step has ended."""
    for found in list(capabilities.values()):
        if found.end_step is not None:
            found.end_step()


def issue_deferred_warnings() -> None:
    """Issue the warnings that the frameworks' adapters have held back."""
    for found in list(capabilities.values()):
        if found.issue_deferred_warnings is not None:
            found.issue_deferred_warnings()


def module_name(cls: type) -> str:
    """Return the name of a class's module. Classes that SWIG has made may have none."""
    return str(getattr(cls, "__module__", "builtins"))


def class_name(cls: type) -> str:
    """Return the name under which a class is stored in a manifest."""
    return stored_names.get(cls) or printable(f"{module_name(cls)}.{cls.__qualname__}")


def mro_names(cls: type) -> list[str]:
    """Return the `class_name` of a class and of each of its bases.

    This lets a caller test for a base class without importing it.
    """
    return [class_name(base) for base in cls.__mro__]


def subclasses(cls: type) -> Iterator[type]:
    """Yield all direct and indirect subclasses of a class that the program has defined."""
    direct: list[type] = type.__subclasses__(cls)
    for subclass in direct:
        yield subclass
        yield from subclasses(subclass)


def resolve(obj: Any, path: str) -> tuple[Adapter, Any]:
    """Return the adapter for an object, and the object with any wrappers removed."""
    try:
        return (_found.get(type(obj)) or _search(type(obj))).resolve(obj)
    except RefusedError as error:
        raise refusal(path, error) from None


def array_adapter(array: object) -> ArrayAdapter:
    """Return the adapter for an object that is known to be a plain array."""
    adapter = adapter_for_class(type(array))
    assert isinstance(adapter, ArrayAdapter)
    return adapter


def adapter_for_class(cls: type) -> Adapter:
    """Return a class's adapter, whose `resolve` may still choose another for an object."""
    return _found.get(cls) or _search(cls)


def members_of(obj: object) -> dict[str, object]:
    """Return the parts that an object keeps outside its attributes. See `HasMembers`."""
    adapter = adapter_for_class(type(obj))
    return adapter.members(obj) if isinstance(adapter, HasMembers) else {}


def knows(cls: type) -> bool:
    """Whether there is an adapter for a class."""
    return adapter_for_class(cls) is not _by_rule[-1][1]


def is_registered(cls: type) -> bool:
    """Whether an adapter was registered for a class or one of its bases, not through a rule."""
    return any(base in _by_class for base in cls.__mro__)


def refusal(path: str, cause: object) -> UnsupportedError:
    """Return the error for an object that cannot be tracked."""
    return UnsupportedError(f"Cannot track {repr(path) if path else 'the root'}: {cause}.")


def named(name: str) -> Adapter | None:
    """Return the adapter for a type name that is stored in a manifest, or `None` if there is none.

    This may import a framework that keepstep supports, but never any other package.
    """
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
        for package in itertools.accumulate(module_name(base).split("."), "{}.{}".format):
            _load(package)


def _search(cls: type) -> Adapter:
    _load_frameworks_of(cls)
    adapter = next((_by_class[base] for base in cls.__mro__ if base in _by_class), None)
    if adapter is None:
        if module_name(cls) != "builtins":
            load_imported_frameworks()  # A framework may have a rule for other packages' classes.
        adapter = next(adapter for rule, adapter in _by_rule if rule(cls))
    _found[cls] = adapter
    return adapter
