"""The checkpoints of other formats in a run folder, and the order in which they were saved."""

import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from keepstep.errors import CorruptError, NotFoundError, UnsupportedError, warn
from keepstep.formats import diagnose, recognise
from keepstep.formats.foreign.opened import blank_head
from keepstep.formats.foreign.tensorflow import names as tf_names
from keepstep.formats.native.reader import Folder, State
from keepstep.manifest.schema import Head
from keepstep.storage.store import Store

# Files and folders with nothing to say that they form a run, but for being named as one's are.
_NUMBERED = re.compile(
    r"(ckpt|checkpoint|model|weights|epoch|step|iter)[-_=]?[0-9]+", re.IGNORECASE
)

Wanted = Callable[[str], object] | None


@dataclass(frozen=True)
class Guest(Folder):
    """A checkpoint of another format.

    Attributes:
        own: Whether keepstep wrote it, so that its head is real and a manager may prune it.
        rank: Its place among those that are not `own`.
    """

    format: str = "tensorflow"
    own: bool = False
    rank: int = 0


def is_strangers(folder: Folder) -> bool:
    """Whether another tool wrote a checkpoint, so that it has no order and must stay as it is."""
    return isinstance(folder, Guest) and not folder.own


def number_of(name: str) -> int | None:
    """The number that a checkpoint's name ends in."""
    found = re.search(r"[0-9]{1,18}\Z", recognise.ENDING.sub("", name))
    return int(found[0]) if found else None


def find(store: Store, run: str, names: list[str], taken: set[str], wanted: Wanted) -> list[Guest]:
    """The guests among a folder's entries, but for the paths that are `taken`."""
    guests = [
        guest
        for name in sorted(names, key=_by_number)
        if (wanted or _NUMBERED.fullmatch)(recognise.ENDING.sub("", name))
        and store.join(run, name) not in taken
        and name + tf_names.INDEX not in names
        and (guest := _numbered(store, store.join(run, name), number_of(name)))
    ]
    guests += [g for g in _bundles(store, run, names, wanted) if g.path not in taken]
    return [replace(guest, rank=rank) for rank, guest in enumerate(guests)]


def _by_number(name: str) -> tuple[int, str]:
    return number_of(name) or 0, name


def _numbered(store: Store, path: str, step: int | None) -> Guest | None:
    try:
        try:
            found = recognise.model_folder(store, path, store.names(path))
        except NotADirectoryError:
            found = recognise.file(store, path)
    except CorruptError as error:
        return Guest(path, State.DAMAGED, fault=str(error), format="")
    except (NotFoundError, FileNotFoundError, IsADirectoryError, UnsupportedError):
        return None
    return found and Guest(path, State.COMMITTED, head=blank_head(step), format=found.format)


def _bundles(store: Store, run: str, names: list[str], wanted: Wanted) -> list[Guest]:
    """TensorFlow's: those that its state file has dropped, by number, and then those it lists."""
    present = {name.removesuffix(tf_names.INDEX) for name in names if name.endswith(tf_names.INDEX)}
    with_data = {found[1] for name in names if (found := tf_names.DATA.fullmatch(name))}
    has_state = tf_names.STATE in names and _is_state(store, run, bool(present and with_data))
    # Plenty of other tools write something.index.
    real = {n for n in present if n in with_data or _is_table(store, store.join(run, n))}
    if not (real or has_state):
        return []
    from keepstep.formats.foreign.tensorflow import state

    try:
        listed = {one.name: one.time for one in state.read(store, run).listed} if has_state else {}
    except CorruptError as error:
        listed = {}
        warn(f"Going by the numbers in the checkpoints' names. {error}")
    others = sorted(real - listed.keys(), key=_by_number)
    guests = []
    for name in (*others, *listed):
        if name in present:
            guest = _bundle(store, store.join(run, name), listed.get(name) or 0.0)
            # What TensorFlow lists is this run's, whatever its name.
            if wanted is None or wanted(name) or (name in listed and not guest.own):
                guests.append(guest)
        elif name == list(listed)[-1] and not any(name == other for other in names):
            index = store.join(run, name + tf_names.INDEX)
            fault = diagnose.damaged(
                index, f"{diagnose.absence(store, index)}, though it is the latest"
            )
            guests.append(Guest(store.join(run, name), State.DAMAGED, fault=str(fault)))
    return guests


def _is_state(store: Store, run: str, expected: bool) -> bool:
    # Plenty of other tools write something called checkpoint.
    try:
        with closing(store.open(store.join(run, tf_names.STATE))) as file:
            return expected or b"model_checkpoint_path" in diagnose.start_of(file)
    except (FileNotFoundError, IsADirectoryError):
        return False


def _is_table(store: Store, prefix: str) -> bool:
    try:
        with closing(store.open(prefix + tf_names.INDEX)) as file:
            return recognise.is_table(file)
    except (FileNotFoundError, IsADirectoryError, PermissionError, EOFError):
        return False


def _bundle(store: Store, prefix: str, time: float) -> Guest:
    from keepstep.formats.foreign.tensorflow import reader

    guest = partial(Guest, prefix)
    try:
        notes = reader.read_header(store, prefix)[1]
    except (CorruptError, IsADirectoryError) as error:
        return guest(State.DAMAGED, fault=str(error))
    except FileNotFoundError:  # It was pruned just now.
        return guest(State.ABSENT)
    if notes is not None:
        return guest(State.COMMITTED, notes.head.save_id, notes.head, own=True)
    return guest(State.COMMITTED, head=blank_head(number_of(store.split(prefix)[1]), time))


def own_head(store: Store, path: str) -> Head | None:
    """The head in a file, if that is the index of a checkpoint that keepstep wrote."""
    prefix = path.removesuffix(tf_names.INDEX)
    if prefix == path or not _is_table(store, prefix):
        return None
    guest = _bundle(store, prefix, 0.0)
    return guest.head if guest.own else None


def delete(store: Store, guest: Guest) -> None:
    """Remove a checkpoint that is `own`."""
    from keepstep.formats.foreign.tensorflow import writer

    writer.delete(store, guest.path)


def merge(ordered: list[Folder], strangers: list[Guest]) -> list[Folder]:
    """Put other tools' checkpoints in order among keepstep's.

    They are older, as when a run has moved to keepstep, unless both their time and their step
    say that the other tool has carried on since. Either alone could be a clock or a rollback.
    """
    ranked = sorted(strangers, key=lambda guest: guest.rank)
    ranked = [guest for guest in ranked if guest.state is not State.ABSENT]
    last = next((folder.head for folder in reversed(ordered) if folder.head), None)
    for index, guest in enumerate(ranked):
        head = guest.head
        if head and last and head.time > last.time and (head.step or 0) > (last.step or 0):
            return [*ranked[:index], *ordered, *ranked[index:]]
    return [*ranked, *ordered]
