"""`Checkpoint`: the objects to track, under their names."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from keepstep import pending
from keepstep.checkpoint.attributes import OverridableProperty
from keepstep.checkpoint.saves import Saves
from keepstep.checkpoint.status import RestoreStatus
from keepstep.errors import listed
from keepstep.graph import registry
from keepstep.graph.adapter import ContainerAdapter
from keepstep.match.rules import Rename, Rules, Transform
from keepstep.options import CheckpointOptions
from keepstep.restoring import opening, pipeline
from keepstep.saving.report import SaveReport
from keepstep.saving.request import Destination, SaveRequest
from keepstep.storage.locate import Location, locate


class Checkpoint:
    """Objects to save and restore together. They are also set and read as attributes.

    ```python
    ckpt = keepstep.Checkpoint(model=model, optimizer=optimizer, step=0)
    ckpt.write("runs/a/final")
    ckpt.restore("runs/a/final")
    ```

    Arrays, modules and other mutable things are restored in place. Numbers and other immutable
    things are replaced, so read them back from the checkpoint, as in `ckpt.step`.

    Args:
        root: An object whose parts are saved under their own names, with no prefix.
        **named: Objects to save under these names. Checkpoints nest.

    Attributes:
        save_counter: How often `save`, or a manager, has saved. It is restored too.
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
        if name in Checkpoint.__slots__ or hasattr(getattr(type(self), name, None), "__set__"):
            object.__setattr__(self, name, value)
        elif name in vars(Checkpoint) and name != "last_save":
            raise _reserved(name)
        else:
            self.__dict__[name] = pending.offer(self, name, value)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __getstate__(self) -> tuple[Any, ...]:
        return self.root, self.save_counter, self.__dict__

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

    def write(
        self,
        path: Location,
        *,
        blocking: bool = True,
        metadata: Mapping[Any, Any] | None = None,
        options: CheckpointOptions | None = None,
        session: Any = None,
    ) -> str:
        """Save to exactly this path, after any earlier `write` or `save` that is still in flight.

        Args:
            path: A folder that does not exist yet, or a checkpoint to replace.
            blocking: If false, return once the values are copied, and write in the background.
            metadata: Plain values to store beside the state. See `Reader.metadata`.
            options: Rarely needed settings.
            session: In TensorFlow's graph mode, the session, if it is not the default one.

        Returns:
            The absolute path of the checkpoint.
        """
        destination = Destination(*locate(path, options))
        request = SaveRequest(destination, options, metadata, self.save_counter, session=session)
        self._saves.save(self, request, blocking=blocking)
        return request.path

    def save(
        self,
        prefix: Location,
        *,
        blocking: bool = True,
        metadata: Mapping[Any, Any] | None = None,
        options: CheckpointOptions | None = None,
        session: Any = None,
    ) -> str:
        """Raise `save_counter` to N, and `write` to `<prefix>-N`."""
        store, path = locate(prefix, options)
        if os.fsdecode(prefix).endswith(("/", os.sep)):  # The name was left out.
            path = store.join(path, "ckpt")
        destination = Destination(store, f"{path}-{self.save_counter + 1}")
        request = SaveRequest(destination, options, metadata, session=session)
        return save_counted(self, request, blocking=blocking)

    def restore(
        self,
        path: Location | None,
        *,
        partial: bool = False,
        rename: Rename | None = None,
        transform: Transform | None = None,
        cast: bool = False,
        options: CheckpointOptions | None = None,
    ) -> RestoreStatus:
        """Give the tracked objects their saved state. All is checked before anything changes.

        Saved values that have no live object yet are applied when that object appears.

        Args:
            path: A checkpoint, a run folder for its latest, or `None` to restore nothing.
            partial: Allow live values that were not saved, and leave them as they are.
            rename: From live paths to saved ones: a mapping of path prefixes, or a function of
                a path. Mapping a prefix to `None` says that it has no saved value.
            transform: Called as `transform(path, array, slot)` with a live path, a NumPy array
                and an optimizer slot's name or `None`. It returns the array to use.
            cast: Convert floating-point values to the live dtype.
            options: Rarely needed settings.

        Raises:
            NotFoundError: There is no checkpoint at the path.
            CorruptError: It is damaged.
            MismatchError: It does not fit the live objects.
        """
        return restore_into(self, path, Rules(partial, rename, transform, cast), options)

    def wait(self) -> None:
        """Wait until all background saves are durable, and raise the error of one that failed."""
        self._saves.wait()


def _reserved(name: str) -> ValueError:
    return ValueError(f"{name!r} is one of Checkpoint's own attributes. Track it by another name.")


def saves_of(checkpoint: Checkpoint) -> Saves:
    """The queues of a checkpoint's saves."""
    return checkpoint._saves


def save_counted(checkpoint: Checkpoint, request: SaveRequest, *, blocking: bool) -> str:
    """Save with the counter raised by one. A save that fails here leaves it as it was."""
    request = replace(request, save_counter=checkpoint.save_counter + 1, counted=True)
    saves_of(checkpoint).save(checkpoint, request, blocking=blocking)
    # A signal handler may have saved more than once meanwhile.
    checkpoint.save_counter = max(checkpoint.save_counter, request.save_counter)
    return request.path


def restore_into(
    checkpoint: Checkpoint,
    path: Location | None,
    rules: Rules,
    options: CheckpointOptions | None,
    *,
    verify_pending: bool = False,
) -> RestoreStatus:
    """`Checkpoint.restore`, which can also verify the values that stay pending."""
    saves = saves_of(checkpoint)
    saves.wait(collect=False)
    with opening.opened(path, rules, options) as fetch:
        if fetch is None:
            return RestoreStatus(checkpoint, None)
        # What comes through the first rank can be had only now.
        verify_pending |= bool(options and options.io_device)
        restoration = pipeline.restore(checkpoint, fetch, rules, verify_pending=verify_pending)
    checkpoint.save_counter = fetch.stored.head.save_counter or checkpoint.save_counter
    saves.note_restore(fetch.stored)
    pipeline.report_restored(fetch.stored, restoration)
    return RestoreStatus(checkpoint, restoration)


class _CheckpointAdapter(ContainerAdapter):
    kind = "checkpoint"

    def children(self, obj: Any) -> dict[Any, Any]:
        return dict(vars(obj))

    def update(self, obj: Any, changes: dict[Any, Any]) -> None:
        vars(obj).update(changes)

    def base(self, obj: Any) -> Any:
        return obj.root


registry.add(_CheckpointAdapter(), Checkpoint)
