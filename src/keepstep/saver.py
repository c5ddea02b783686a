"""Saving and restoring by flat names, in the same format as `Checkpoint`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any, SupportsIndex

from keepstep import job, pending, tf_spellings
from keepstep.adapters.execution_modes import never_traced, traced_as_op, use_session
from keepstep.catalog import scanning
from keepstep.checkpoint.status import RestoreStatus
from keepstep.formats.entries import EntryState
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.graph import registry
from keepstep.graph.adapter import (
    ArrayAdapter,
    Fill,
    HasNamedVariables,
    NamedVariable,
    OptimizerAdapter,
    Subtree,
)
from keepstep.graph.whole_numbers import whole_number
from keepstep.manifest.paths import FLAT
from keepstep.match.rules import Rules
from keepstep.options import CheckpointOptions
from keepstep.pending import Restoration
from keepstep.restoring import opening, pipeline
from keepstep.restoring.fetch import CheckpointFetch
from keepstep.runtime import background
from keepstep.runtime.errors import UnsupportedError, listed
from keepstep.saving.queue import SaveQueue
from keepstep.saving.request import Destination, SaveRequest
from keepstep.storage.locate import Location, locate
from keepstep.storage.store import Store


class Saver:
    """Saves a fixed set of arrays under names of your choosing.

    Args:
        variables: A dict of arrays by name; or a list of variables that have names of their own,
            and of pairs of a name and an array, as from `named_parameters()`. A trailing
            `:0` is dropped from a name.

    Examples:
        >>> saver = keepstep.Saver(torch.nn.Linear(2, 2).named_parameters())
        >>> path = saver.save("runs/weights", global_step=7)
        >>> path, saver.restore(path).restored
        ('.../runs/weights-7', ['weight', 'bias'])
    """

    def __init__(self, variables: Mapping[str, object] | Iterable[object]) -> None:
        if isinstance(variables, Mapping):
            self._variables: Mapping[str, Any] | list[Any] = variables
        else:
            self._variables = list(map(_with_name, variables))
        self._pairs()
        self._last: Restoration | None = None
        self._restored_order = 0

    def __repr__(self) -> str:
        names = [_plain(name) for name, _ in self._pairs()]
        return f"<Saver of {listed(names, 3) or 'nothing'}>"

    @traced_as_op(lambda self, *_, **__: self._root())
    @tf_spellings.keywords(save_path="prefix")
    def save(
        self,
        prefix: Location,
        global_step: SupportsIndex | None = None,
        *,
        options: CheckpointOptions | None = None,
        session: object = None,
    ) -> str:
        """Save to `prefix`, or `<prefix>-<global_step>`, and return that path.

        If `prefix` is an existing folder that is not a checkpoint, the prefix is `<prefix>/ckpt`.
        """
        root, options = self._root(), tf_spellings.own_options(options)
        store, path = locate(prefix, options, is_written=True)
        if job.decide(options, "naming a save", lambda: _is_plain_folder(store, path)):
            path = store.join(path, "ckpt")
        if global_step is not None:
            with use_session(session):
                path = f"{path}-{whole_number('global_step', global_step)}"
        destination, order = Destination(store, path), self._restored_order
        request = SaveRequest(destination, options, restored_order=order, session=session)
        SaveQueue().save(root, request)
        if self._last is not None:
            self._last.warn_of_unclaimed(carried=False)
        return path

    @never_traced
    @tf_spellings.keywords(save_path="path")
    def restore(self, path: Location, *, options: CheckpointOptions | None = None) -> RestoreStatus:
        """Fill each array with the one saved under its name.

        Raises:
            NotFoundError: A name is not in the checkpoint. Nothing has changed.
        """
        root, options = self._root(), tf_spellings.own_options(options)
        if not isinstance(self._variables, MutableMapping):
            _check_fillable(root)
        before = dict(root)
        with opening.opened(locate(path, options)[1], Rules(), options) as fetch:
            assert fetch is not None
            with closing(fetch):
                self._last = _restore_named(fetch, root, None)
        pipeline.warn_of_world_size_after_restore(fetch.stored, self._last)
        pending.track(self._last, [])
        self._restored_order = max(self._restored_order, fetch.stored.head.order)
        if isinstance(self._variables, MutableMapping):
            for name, _ in self._pairs():
                if root[_plain(name)] is not before[_plain(name)]:
                    self._variables[name] = root[_plain(name)]
        return RestoreStatus(root, self._last)

    def _pairs(self) -> list[tuple[str, object]]:
        """Return the variables as pairs of a name and a variable, and validate the names."""
        held = self._variables
        pairs = list(held.items()) if isinstance(held, Mapping) else held
        for pair in pairs:
            if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
                raise TypeError(
                    f"Saver needs a name for each variable, and got a {type(pair).__name__}. "
                    "Pass a dict with string keys, or model.named_parameters()."
                )
            if not _plain(pair[0]) or any("\ud800" <= c <= "\udfff" for c in pair[0]):
                raise ValueError(f"{pair[0]!r} cannot be a variable's name.")
        return pairs

    def _root(self) -> Subtree:
        root = Subtree(FLAT)
        for name, variable in self._pairs():
            if root.setdefault(_plain(name), variable) is not variable:
                raise ValueError(
                    f"Two different variables are called {_plain(name)!r}. Rename one."
                )
        return root


def _with_name(item: Any) -> Any:
    """Return `(name, item)` for a variable that has its own name, or else the item unchanged."""
    adapter = registry.adapter_for_class(type(item))
    name = adapter.name(item) if isinstance(adapter, NamedVariable) else None
    return item if name is None else (name, item)


def _plain(name: str) -> str:
    """Drop the `:0` that TensorFlow appends to a variable's name."""
    return name.removesuffix(":0")


def _is_plain_folder(store: Store, path: str) -> bool:
    """Whether a path is an existing folder that is neither a checkpoint nor the remains of one."""
    background.wait_for(path)
    folder = scanning.inspect(store, path)
    if folder.state is EntryState.UNRELATED:
        try:
            store.names(path)
        except NotADirectoryError:
            return False
        return True
    return folder.state is EntryState.UNFINISHED and not folder.has_leftovers


def _check_fillable(root: Subtree) -> None:
    """Raise `UnsupportedError` if any variable cannot be restored in place."""
    for name, variable in root.items():
        adapter, obj = registry.resolve(variable, name)
        is_array = isinstance(adapter, ArrayAdapter) and adapter.view(obj).fill is not Fill.REPLACE
        if not (is_array or adapter.stateful):
            raise UnsupportedError(
                f"Cannot restore {name!r} in place, as it is a {type(obj).__name__} that cannot "
                "be written to. Give the Saver a dict, in which it can be replaced."
            )


def _wanted(root: Subtree, map_func: Callable[[str], str] | None) -> dict[str, str]:
    """Map each variable's name to the name under which it should have been saved."""
    return {name: _plain(map_func(name)) if map_func else name for name in root}


def _found(stored: OpenCheckpoint, wanted: dict[str, str]) -> dict[str, str]:
    """Map each variable's name to its path in the checkpoint, if the checkpoint has it."""
    found = {}
    for name, saved in wanted.items():
        # A `Checkpoint` joins with slashes what `named_parameters` joins with dots.
        spellings = (saved, saved.replace(".", "/"))
        if route := next((s for s in spellings if stored.graph.route(s)), None):
            found[name] = route
    return found


def _restore_named(
    fetch: CheckpointFetch, root: Subtree, map_func: Callable[[str], str] | None
) -> Restoration:
    """Restore each variable in `root` by its name. Raise `NotFoundError` if one was not saved."""
    stored, wanted = fetch.stored, _wanted(root, map_func)
    found = _found(stored, wanted)
    # A tied variable has several names, and needs to have been saved under only one.
    by_object = {id(root[name]): saved for name, saved in found.items()}
    for name in wanted:
        if name not in found:
            found[name] = by_object.get(id(root[name])) or wanted[name]
            stored.find(found[name])
    rules = Rules(rename={name: saved for name, saved in found.items() if name != saved})
    return pipeline.restore_once(root, fetch, rules)[1]


@contextmanager
def restore_variables_on_create(
    path: Location, map_func: Callable[[str], str] | None = None
) -> Iterator[None]:
    """Restore the variables that are created inside this block from a checkpoint.

    A TensorFlow variable is restored immediately, by its name, and a Keras variable by its path. A
    PyTorch module is restored before its first call or at the end of the block. Its parameters and
    buffers are named relative to the outermost module, as in that module's `state_dict`.

    Args:
        path: A checkpoint from a `Saver`, or from a `Checkpoint` with the module as its root.
        map_func: Turns a variable's name into the name under which it was saved.

    Raises:
        NotFoundError: A new variable's name is not in the checkpoint.

    Examples:
        >>> old = torch.nn.Linear(2, 2)
        >>> with keepstep.restore_variables_on_create(keepstep.save("runs/layer", old)):
        ...     new = torch.nn.Linear(2, 2)
        >>> torch.equal(new.weight, old.weight)
        True
    """

    def deliver(variables: dict[str, object], optional: bool) -> None:
        root = Subtree(FLAT)
        root.update(variables)
        _check_fillable(root)
        if not optional or _found(stored, _wanted(root, map_func)):
            _restore_named(opening.fetch_for(stored, Rules(), None, owned=False), root, map_func)

    registry.load_imported_frameworks()
    watchers = [c.on_create for c in registry.capabilities.values() if c.on_create is not None]
    if not watchers:
        raise UnsupportedError("Import your framework before restore_variables_on_create.")
    with closing(opening.open_stored(path)) as stored, ExitStack() as stack:
        for watch in watchers:
            stack.enter_context(watch(deliver))
        yield


def get_optimizer_variables(optimizer: object, *, prefix: str | None = None) -> list[Any]:
    """Return an optimizer's variables, to add to a `Saver`'s list.

    Keras and TensorFlow variables have names of their own. PyTorch tensors are returned as pairs of
    a name and a tensor, with names like `Adam/fc.weight/exp_avg`. If the optimizer was not given
    parameter names, the parameter's position is used. Optimizer state exists only after the first
    step. To restore into an optimizer that has not stepped, or to restore its hyperparameters, use
    a `Checkpoint`.

    Args:
        optimizer: The optimizer.
        prefix: What the names begin with. In PyTorch, by default, the optimizer's class.

    Raises:
        UnsupportedError: Its state is not a set of arrays that can be listed.

    Examples:
        >>> model = torch.nn.Linear(2, 2, bias=False)
        >>> optimizer = torch.optim.SGD(model.named_parameters(), momentum=0.9)
        >>> model(torch.ones(2)).sum().backward()
        >>> optimizer.step()
        >>> [name for name, _ in keepstep.get_optimizer_variables(optimizer)]
        ['SGD/weight/momentum_buffer']
    """
    adapter, optimizer = registry.resolve(optimizer, "optimizer")
    if not isinstance(adapter, OptimizerAdapter):
        raise UnsupportedError(
            f"A {type(optimizer).__name__} has no optimizer state that keepstep can list. Track it "
            "in a Checkpoint."
        )
    if (
        isinstance(adapter, HasNamedVariables)
        and (named := adapter.variables(optimizer)) is not None
    ):
        if prefix is None:
            return named
        return [(f"{prefix}/{name}", variable) for name, variable in map(_with_name, named)]
    prefix = type(optimizer).__name__ if prefix is None else prefix
    pairs: list[tuple[str, object]] = []
    position = 0
    for group in adapter.groups(optimizer):
        for index, param in enumerate(group.params):
            owner = group.names[index] if group.names else position
            slots = adapter.slots(optimizer, param).items()
            pairs += [
                (f"{prefix}/{owner}/{name}", slot) for name, slot in slots if slot is not None
            ]
            position += 1
    for name, slot in pairs:
        if not isinstance(registry.resolve(slot, name)[0], ArrayAdapter):
            raise UnsupportedError(
                f"The slot {name} is not an array. Track the optimizer in a Checkpoint."
            )
    return pairs
