"""`Checkpoint`: a set of named objects that are saved and restored together."""

import os
import threading
import time
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from keepstep import job, pending, tf_spellings
from keepstep.adapters.execution_modes import never_traced, traced_as_op
from keepstep.checkpoint import display, global_rngs
from keepstep.checkpoint.saves import Restored, Saves
from keepstep.checkpoint.status import RestoreStatus
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.graph import companions, registry
from keepstep.graph.adapter import ExtendsRoot, OptimizerAdapter, RefusedError
from keepstep.graph.settings import watch_steps
from keepstep.graph.whole_numbers import whole_number
from keepstep.manifest.patterns import PathPatterns
from keepstep.match.rules import Rename, Rules, Transform
from keepstep.options import CheckpointOptions
from keepstep.restoring import opening, pipeline, repairing, rerooting
from keepstep.runtime.errors import CorruptError, listed
from keepstep.runtime.warnings import WarningScope, warn, warnings_raised_last
from keepstep.saving.report import SaveReport
from keepstep.saving.request import Destination, SaveRequest
from keepstep.storage.locate import Location, locate
from keepstep.storage.urls import without_secrets


class Checkpoint(tf_spellings.Trackable):
    """Objects to save and restore together. You can also set and read them as attributes.

    Arrays, modules and other mutable objects are restored in place. Numbers and other immutable
    values are replaced, so read them back from the `Checkpoint`, as in `ckpt.step`.

    Args:
        root: An object whose children are saved under their own names, with no prefix. It may be
            given as a weak reference.
        **named: Objects to save under these names. A `Checkpoint` may contain another.

    Attributes:
        save_counter: How many times `save` or a manager has saved. A restore sets it too. It is an
            `int` that also has TensorFlow's `numpy()` method.

    Raises:
        ValueError: A name is one of the class's own attributes, such as `save` or `last_save`.

    Examples:
        >>> ckpt = keepstep.Checkpoint(model=torch.nn.Linear(2, 2), step=7)
        >>> path = ckpt.write("runs/final")
        >>> ckpt.step = 0
        >>> status = ckpt.restore(path)
        >>> ckpt.step
        7
    """

    __slots__ = ("_saves", "root", "save_counter")

    root: Any
    save_counter: int
    _saves: Saves

    def __init__(self, root: object = None, **named: object) -> None:
        registry.load_imported_frameworks()  # TensorFlow's adapters make this a trackable object.
        self.root, self.save_counter, self._saves = root, 0, Saves()
        for name, value in named.items():
            if name in (*Checkpoint.__slots__, "__dict__", "__weakref__"):
                raise _reserved(name)
            setattr(self, name, value)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "save_counter":
            object.__setattr__(self, name, tf_spellings.SaveCounter(whole_number(name, value)))
        elif name in vars(Checkpoint) and name not in Checkpoint.__slots__:
            raise _reserved(name)
        elif name in Checkpoint.__slots__ or hasattr(getattr(type(self), name, None), "__set__"):
            object.__setattr__(self, name, value)
        else:
            self.__dict__[name] = pending.offer(self, name, value)
            if isinstance(registry.adapter_for_class(type(value)), OptimizerAdapter):
                watch_steps(value)
            self._after_assignment(name)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __getstate__(self) -> tuple[object, int, dict[str, object]]:
        return self.root, int(self.save_counter), self.__dict__

    def __setstate__(self, state: tuple[object, int, dict[str, object]]) -> None:
        (self.root, self.save_counter), self._saves = state[:2], Saves()
        self.__dict__.update(state[2])

    def __repr__(self) -> str:
        root = [] if self.root is None else [f"root={type(self.root).__name__}"]
        names = root + [f"{name}={type(value).__name__}" for name, value in vars(self).items()]
        return f"Checkpoint({listed(names, 12)})"

    def _repr_html_(self) -> str:
        return display.html_table("Checkpoint", self)

    @property
    def last_save(self) -> SaveReport | None:
        """The report of the last finished save, or `None` if no save has finished."""
        return self._saves.last

    @traced_as_op(lambda self, *_, **__: self)
    @tf_spellings.keywords(file_prefix="path")
    def write(
        self,
        path: Location,
        options: CheckpointOptions | None = None,
        *,
        blocking: bool = True,
        metadata: Mapping[Any, object] | None = None,
        session: object = None,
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
            OSError: Writing failed, or the path holds something other than a checkpoint.

        Examples:
            >>> path = keepstep.Checkpoint(step=7).write("runs/final", metadata={"commit": "a1b2"})
            >>> keepstep.load(path)
            {'step': 7}
        """
        options = tf_spellings.own_options(options)
        destination = Destination(*locate(path, options, is_written=True))
        counter = int(self.save_counter)
        request = SaveRequest(destination, options, metadata, counter, session=session)
        with self._saves.warning_scope():
            self._saves.save(self, self._saves.complete_request(request), blocking=blocking)
        return request.path

    @traced_as_op(lambda self, *_, **__: self)
    @tf_spellings.keywords(file_prefix="prefix")
    def save(
        self,
        prefix: Location,
        options: CheckpointOptions | None = None,
        *,
        blocking: bool = True,
        metadata: Mapping[Any, object] | None = None,
        session: object = None,
    ) -> str:
        """Increase `save_counter` by one, and `write` to `<prefix>-<save_counter>`.

        The other arguments, the result and the errors are those of `write`.

        Examples:
            >>> ckpt = keepstep.Checkpoint(step=7)
            >>> ckpt.save("runs/a/ckpt")
            '.../runs/a/ckpt-1'
            >>> ckpt.save_counter
            1
        """
        options = tf_spellings.own_options(options)
        store, path = locate(prefix, options, is_written=True)
        if without_secrets(prefix).endswith(("/", os.sep)):  # The prefix is only a folder.
            path = store.join(path, "ckpt")
        destination = Destination(store, f"{path}-{self.save_counter + 1}")
        request = SaveRequest(destination, options, metadata, session=session)
        with self._saves.warning_scope():
            return save_counted(self, self._saves.complete_request(request), blocking=blocking)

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
        """Restore the tracked objects. Everything is verified before any object changes.

        A saved value that has no live object yet stays pending, and is applied when that object
        appears.

        Args:
            path: A checkpoint, a run folder for its latest checkpoint, or `None` to restore
                nothing.
            options: Rarely needed settings.
            partial: Allow live values that the checkpoint lacks, and leave them unchanged.
            rename: Maps live paths to saved paths. It is a mapping of path prefixes, or a function
                of a path. Mapping a prefix to `None` declares that it has no saved value.
            transform: Called as `transform(path, array, slot)` with a live path, a NumPy array and
                an optimizer slot's name or `None`. It returns the array to use.
            cast: Convert floating-point values to the live dtype.
            keep_live: Paths, or patterns with `*`, that keep their live values. They count as
                neither missing nor pending. A kept parameter also keeps its live optimizer state.
            resize: Paths or patterns whose live arrays take the saved shape, as does their
                optimizer state.

        Raises:
            NotFoundError: There is no checkpoint at the path.
            CorruptError: The checkpoint is damaged.
            MismatchError: The checkpoint does not fit the live objects.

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
    return ValueError(
        f"{name!r} is one of Checkpoint's own attributes. Track the object under another name. If "
        f"a checkpoint has it under this name, restore with rename={{'new_name': {name!r}}}."
    )


def saves_of(checkpoint: Checkpoint) -> Saves:
    """The internal state of a `Checkpoint`, such as its save queues."""
    return checkpoint._saves


@warnings_raised_last()
def save_counted(checkpoint: Checkpoint, request: SaveRequest, *, blocking: bool) -> str:
    """Save, increment `save_counter` and return the path.

    A blocking save counts once it is committed, and a background save as soon as it starts.
    """
    counter, is_counted = checkpoint.save_counter + 1, threading.Event()
    request = replace(request, save_counter=counter, counted=True, on_commit=is_counted.set)
    try:
        saves_of(checkpoint).save(checkpoint, request, blocking=blocking)
        is_counted.set()  # A background save is counted when it starts, before its commit.
    finally:
        if is_counted.is_set():
            # A signal handler may have saved more than once in the meantime.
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
    warnings: WarningScope | None = None,
) -> RestoreStatus:
    """Restore a `Checkpoint`, for `Checkpoint.restore` or for a manager.

    Args:
        resuming: Whether a run resumes. If so, the restore also verifies the values that stay
            pending, freezes the weights that the run had frozen, and tolerates damaged chunks
            whose saved values the live arrays already hold.
        warnings: The manager's scope. By default, the `harmless=` of all managers apply.
    """
    with saves_of(checkpoint).warning_scope() if warnings is None else warnings.active():
        return _restore_and_record(checkpoint, path, rules, options, resuming)


def _restore_and_record(
    checkpoint: Checkpoint,
    path: Location | None,
    rules: Rules,
    options: CheckpointOptions | None,
    resuming: bool,
) -> RestoreStatus:
    """Restore, record the restore for later saves and for the managers, and run the checks."""
    saves, began = saves_of(checkpoint), time.time()
    saves.wait(collect=False)
    if not resuming:  # For a resume, the manager has already done this.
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
    saves.record_restore(
        Restored(
            stored.path,
            stored.head,
            stored.graph.arrays,
            began,
            is_whole,
            is_on_all,
            bool(repaired),
            global_rngs.saved_states(stored, rules) if resuming else {},
            _deliberate_change(checkpoint, stored, restoration, job.world_of(options).size),
        )
    )
    if repaired:
        warn(
            "damaged-shared-file",
            f"There is damage in {listed(repaired, 3)}, but the live arrays already held the saved "
            f"values, so {stored.path} has been restored exactly. The next save writes those "
            "arrays again. Check the disk.",
        )
    pipeline.warn_of_world_size_after_restore(stored, restoration)
    if summary := saves.start.apply_restore(checkpoint, restoration, resuming=resuming):
        for check in saves.checks:
            check.after_restore(summary)
    return RestoreStatus(checkpoint, restoration)


def _deliberate_change(
    root: object, stored: OpenCheckpoint, restoration: pending.Restoration, size: int
) -> str:
    """Return a sentence about what a restore has changed on purpose, or `""` if nothing."""
    rules, saved_size = restoration.rules, stored.rank_view.saved_size if stored.rank_view else 1
    if saved_size != size:
        return f"The world size has changed from {saved_size} to {size}."
    if stored.rank_view and stored.rank_view.has_moved:
        return "The ranks hold other parts of the model than at the save."
    used = {
        "keep_live": rules.kept,
        "rename": rules.rename,
        "transform": rules.transform,
        "cast": rules.cast,
        "resize": rules.resizable,
        "partial": rules.partial and restoration.missing(root),
    }
    return next((f"The restore used {name}=." for name, value in used.items() if value), "")


def _restore(
    checkpoint: Checkpoint,
    path: Location | None,
    rules: Rules,
    options: CheckpointOptions | None,
    resuming: bool,
    damage: CorruptError | None = None,
) -> tuple[OpenCheckpoint, pending.Restoration, list[str]] | None:
    """Try one restore. Returns `None` if there is no path to restore.

    Otherwise it returns the open checkpoint, the `Restoration`, and the files that were repaired.
    `damage` is the error of a first try. If it is given, damaged chunks are taken from live arrays
    that already hold the saved values, and `damage` is raised again if there are none.
    """
    view, repaired = rerooting.for_objects(checkpoint, rules), []
    with opening.opened(path, rules, options, view=view) as fetch:
        if fetch is None:
            return None
        if damage is not None:
            assert fetch.rendezvous is not None
            repaired = repairing.use_live_chunks(checkpoint, fetch.stored, fetch.rendezvous)
            if not repaired:
                raise damage
        # Data that is relayed through rank 0 can be read only during this call.
        verify_pending = resuming or job.is_relayed(options)
        restoration = pipeline.restore(checkpoint, fetch, rules, verify_pending=verify_pending)
    return fetch.stored, restoration, repaired


class _CheckpointAdapter(ExtendsRoot):
    """Saves a `Checkpoint` as the children of its `root`, plus its own named objects."""

    kind = "checkpoint"

    def children(self, obj: Checkpoint) -> dict[str, object]:
        # Adding the companions here shows them to the checks and the probes too.
        registry.load_eager_frameworks()
        return dict(companions.added(dict(vars(obj)), ""))

    def update(self, obj: Checkpoint, changes: dict[str, object]) -> None:
        vars(obj).update(changes)

    def base(self, obj: Checkpoint) -> object:
        if not isinstance(obj.root, weakref.ref):
            return obj.root
        if (root := obj.root()) is None:
            raise RefusedError("it was given as a weak reference, and its object no longer exists")
        return root


registry.add(_CheckpointAdapter(), Checkpoint)
