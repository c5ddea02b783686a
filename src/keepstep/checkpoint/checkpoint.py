"""`Checkpoint`: the objects to track, under their names."""

import os
import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from keepstep import job, pending, tf_spellings
from keepstep.adapters.tracing import never_traced
from keepstep.checkpoint.attributes import OverridableProperty
from keepstep.checkpoint.saves import Restored, Saves
from keepstep.checkpoint.status import RestoreStatus
from keepstep.formats.opened import OpenCheckpoint
from keepstep.graph import registry
from keepstep.graph.adapter import ContainerAdapter, OptimizerAdapter
from keepstep.graph.counts import whole_number
from keepstep.graph.settings import watch_steps
from keepstep.manifest.patterns import PathPatterns, Patterns
from keepstep.match.rules import Rename, Rules, Transform
from keepstep.options import CheckpointOptions
from keepstep.restoring import opening, pipeline, repairing, views
from keepstep.runtime.errors import CorruptError, listed
from keepstep.runtime.warnings import warn, warnings_raised_last
from keepstep.saving.report import SaveReport
from keepstep.saving.request import Destination, SaveRequest
from keepstep.storage.locate import Location, locate
from keepstep.storage.urls import without_secrets

# Attributes of the class under whose names a program may still track something of its own.
_FREE_NAMES = ("last_save", "read", "sync")


class Checkpoint:
    """Objects to save and restore together. They are also set and read as attributes.

    Arrays, modules and other mutable things are restored in place. Numbers and other immutable
    things are replaced, so read them back from the checkpoint, as in `ckpt.step`.

    Args:
        root: An object whose parts are saved under their own names, with no prefix.
        **named: Objects to save under these names. Checkpoints nest.

    Attributes:
        save_counter: How often `save`, or a manager, has saved. It is restored too. It is an
            `int`, which also has TensorFlow's `numpy()`.

    Raises:
        ValueError: A name is one of the class's own attributes, such as `save`.

    Examples:
        >>> ckpt = keepstep.Checkpoint(model=torch.nn.Linear(2, 2), step=7)
        >>> path = ckpt.write("runs/final")
        >>> ckpt.step = 0
        >>> status = ckpt.restore(path)
        >>> ckpt.step
        7
    """

    __slots__ = ("__dict__", "__weakref__", "_saves", "root", "save_counter")

    root: Any
    save_counter: int
    _saves: Saves

    def __init__(self, root: Any = None, **named: Any) -> None:
        self.root, self.save_counter, self._saves = root, 0, Saves()
        for name, value in named.items():
            if name in Checkpoint.__slots__:
                raise _reserved(name)
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "save_counter":
            object.__setattr__(self, name, tf_spellings.SaveCounter(whole_number(name, value)))
        elif name in Checkpoint.__slots__ or hasattr(getattr(type(self), name, None), "__set__"):
            object.__setattr__(self, name, value)
        elif name in vars(Checkpoint) and name not in _FREE_NAMES:
            raise _reserved(name)
        else:
            self.__dict__[name] = pending.offer(self, name, value)
            if isinstance(registry.adapter_for_class(type(value)), OptimizerAdapter):
                watch_steps(value)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __getstate__(self) -> tuple[Any, ...]:
        return self.root, int(self.save_counter), self.__dict__

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        (self.root, self.save_counter), self._saves = state[:2], Saves()
        self.__dict__.update(state[2])

    def __repr__(self) -> str:
        root = [] if self.root is None else [f"root={type(self.root).__name__}"]
        names = root + [f"{name}={type(value).__name__}" for name, value in vars(self).items()]
        return f"Checkpoint({listed(names, 12)})"

    @OverridableProperty
    def last_save(self) -> SaveReport | None:
        """What the last finished save cost, or `None` before there has been one."""
        return self._saves.last

    @never_traced
    @tf_spellings.keywords(file_prefix="path")
    def write(
        self,
        path: Location,
        options: CheckpointOptions | None = None,
        *,
        blocking: bool = True,
        metadata: Mapping[Any, Any] | None = None,
        session: Any = None,
    ) -> str:
        """Save to exactly this path, after any earlier `write` or `save` that is still in flight.

        Args:
            path: A folder that does not exist yet, or a checkpoint to replace.
            options: Rarely needed settings.
            blocking: If false, return once the values are copied, and write in the background.
            metadata: Plain values to store beside the state. See `Reader.metadata`.
            session: In TensorFlow's graph mode, the session, if it is not the default one.

        Returns:
            The absolute path of the checkpoint.

        Raises:
            UnsupportedError: An object cannot be tracked. Nothing was written.
            OSError: Writing failed, or the path holds something that is no checkpoint.

        Examples:
            >>> path = keepstep.Checkpoint(step=7).write("runs/final", metadata={"commit": "a1b2"})
            >>> keepstep.load(path)
            {'step': 7}
        """
        options = tf_spellings.own_options(options)
        destination, counter = Destination(*locate(path, options)), int(self.save_counter)
        request = SaveRequest(destination, options, metadata, counter, session=session)
        self._saves.save(self, self._saves.unmanaged(request), blocking=blocking)
        return request.path

    @never_traced
    @tf_spellings.keywords(file_prefix="prefix")
    def save(
        self,
        prefix: Location,
        options: CheckpointOptions | None = None,
        *,
        blocking: bool = True,
        metadata: Mapping[Any, Any] | None = None,
        session: Any = None,
    ) -> str:
        """Raise `save_counter` to N, and `write` to `<prefix>-N`.

        The other arguments, the result and the errors are those of `write`.

        Examples:
            >>> ckpt = keepstep.Checkpoint(step=7)
            >>> ckpt.save("runs/a/ckpt")
            '.../runs/a/ckpt-1'
            >>> ckpt.save_counter
            1
        """
        options = tf_spellings.own_options(options)
        store, path = locate(prefix, options)
        if without_secrets(prefix).endswith(("/", os.sep)):  # The name was left out.
            path = store.join(path, "ckpt")
        destination = Destination(store, f"{path}-{self.save_counter + 1}")
        request = SaveRequest(destination, options, metadata, session=session)
        return save_counted(self, self._saves.unmanaged(request), blocking=blocking)

    @never_traced
    @tf_spellings.keywords(save_path="path")
    def restore(
        self,
        path: Location | None,
        options: CheckpointOptions | None = None,
        *,
        partial: bool = False,
        rename: Rename | None = None,
        transform: Transform | None = None,
        cast: bool = False,
        keep_live: PathPatterns = (),
        resize: PathPatterns = (),
    ) -> RestoreStatus:
        """Give the tracked objects their saved state. All is checked before anything changes.

        Saved values that have no live object yet are applied when that object appears.

        Args:
            path: A checkpoint, a run folder for its latest, or `None` to restore nothing.
            options: Rarely needed settings.
            partial: Allow live values that were not saved, and leave them as they are.
            rename: From live paths to saved ones: a mapping of path prefixes, or a function of
                a path. Mapping a prefix to `None` says that it has no saved value.
            transform: Called as `transform(path, array, slot)` with a live path, a NumPy array
                and an optimizer slot's name or `None`. It returns the array to use.
            cast: Convert floating-point values to the live dtype.
            keep_live: Paths, or patterns with `*`, whose live values stay. They count as neither
                missing nor pending. A parameter that stays keeps its live slots too.
            resize: Paths or patterns whose live arrays take the saved shape, with their slots.

        Raises:
            NotFoundError: There is no checkpoint at the path.
            CorruptError: It is damaged.
            MismatchError: It does not fit the live objects.

        Examples:
            >>> path = keepstep.save("runs/old", {"body": np.ones(2)})
            >>> ckpt = keepstep.Checkpoint(encoder=np.zeros(2), head=np.zeros(3))
            >>> ckpt.restore(path, rename={"encoder": "body"}, partial=True).missing
            ['head']
            >>> ckpt.encoder
            array([1., 1.])
        """
        rules = Rules(partial, rename, transform, cast, keep_live, resize)
        return restore_into(self, path, rules, tf_spellings.own_options(options))

    @never_traced
    @tf_spellings.keywords(save_path="path")
    def read(
        self, path: Location | None, options: CheckpointOptions | None = None, **as_restore: Any
    ) -> RestoreStatus:
        """TensorFlow's other name for `restore`."""
        return self.restore(path, options=options, **as_restore)

    def wait(self) -> None:
        """Wait until all background saves are durable, and raise the error of one that failed.

        Examples:
            >>> ckpt = keepstep.Checkpoint(weights=np.ones(4))
            >>> path = ckpt.write("runs/final", blocking=False)
            >>> ckpt.wait()
            >>> ckpt.last_save.bytes
            32
        """
        self._saves.wait()

    def sync(self) -> None:
        """TensorFlow's name for `wait`."""
        self.wait()


def _reserved(name: str) -> ValueError:
    return ValueError(f"{name!r} is one of Checkpoint's own attributes. Track it by another name.")


def saves_of(checkpoint: Checkpoint) -> Saves:
    """The queues of a checkpoint's saves."""
    return checkpoint._saves


@warnings_raised_last()
def save_counted(checkpoint: Checkpoint, request: SaveRequest, *, blocking: bool) -> str:
    """Save with the counter raised by one. A save that fails before its commit is not counted."""
    counter, committed = checkpoint.save_counter + 1, threading.Event()
    request = replace(request, save_counter=counter, counted=True, on_commit=committed.set)
    is_under_way = False
    try:
        saves_of(checkpoint).save(checkpoint, request, blocking=blocking)
        is_under_way = True
    finally:
        if is_under_way or committed.is_set():
            # A signal handler may have saved more than once meanwhile.
            checkpoint.save_counter = max(checkpoint.save_counter, counter)
    return request.path


@warnings_raised_last()
def restore_into(
    checkpoint: Checkpoint,
    path: Location | None,
    rules: Rules,
    options: CheckpointOptions | None,
    *,
    resuming: bool = False,
    harmless: Patterns | None = None,
) -> RestoreStatus:
    """`Checkpoint.restore`, or a manager's.

    Args:
        resuming: Also verify the values that stay pending, freeze what the run had frozen, and go
            on past damage where the live arrays hold the saved values already.
        harmless: The manager's. By default, those of all managers of the checkpoint.
    """
    saves, began = saves_of(checkpoint), time.time()
    saves.wait(collect=False)
    if not resuming:  # The manager has seen to it.
        saves.start.record_again(checkpoint)
    try:
        done = _restore(checkpoint, path, rules, options, resuming)
    except CorruptError as damage:
        if not resuming:
            raise
        done = _restore(checkpoint, path, rules, options, resuming, damage)
    if done is None:
        return RestoreStatus(checkpoint, None)
    stored, restoration, repaired = done
    checkpoint.save_counter = stored.head.save_counter or checkpoint.save_counter
    is_whole = not (rules.partial or rules.kept)
    is_on_all = job.world_of(options).size == job.all_ranks(options).size
    saves.note_restore(
        Restored(
            stored.path,
            stored.head,
            stored.graph.arrays,
            began,
            is_whole,
            is_on_all,
            bool(repaired),
        )
    )
    if repaired:
        warn(
            "damaged-shared-file",
            f"There is damage in {listed(repaired, 3)}, but the live arrays already held the saved "
            f"values, so {stored.path} has been restored exactly. The next save writes those "
            "arrays again. Check the disk.",
        )
    pipeline.report_restored(stored, restoration)
    harmless = saves.harmless if harmless is None else harmless
    saves.start.compare(checkpoint, restoration, harmless, resuming=resuming)
    return RestoreStatus(checkpoint, restoration)


def _restore(
    checkpoint: Checkpoint,
    path: Location | None,
    rules: Rules,
    options: CheckpointOptions | None,
    resuming: bool,
    damage: CorruptError | None = None,
) -> tuple[OpenCheckpoint, pending.Restoration, list[str]] | None:
    """Restore once. After `damage`, also returns the files that live arrays have stood in for."""
    view, repaired = views.for_objects(checkpoint, rules), []
    with opening.opened(path, rules, options, view=view) as fetch:
        if fetch is None:
            return None
        if damage is not None:
            assert fetch.rendezvous is not None
            repaired = repairing.use_live_chunks(checkpoint, fetch.stored, fetch.rendezvous)
            if not repaired:
                raise damage
        # What comes through the first rank can be had only now.
        verify_pending = resuming or job.is_relayed(options)
        restoration = pipeline.restore(checkpoint, fetch, rules, verify_pending=verify_pending)
    return fetch.stored, restoration, repaired


class _CheckpointAdapter(ContainerAdapter):
    kind = "checkpoint"

    def children(self, obj: Any) -> dict[Any, Any]:
        return dict(vars(obj))

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        vars(obj).update(changes)

    def base(self, obj: Any) -> Any:
        return obj.root


registry.add(_CheckpointAdapter(), Checkpoint)
