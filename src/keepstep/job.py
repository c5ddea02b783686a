"""Finding the other ranks of a job, and the way from each to the store."""

import contextlib
import itertools
import threading
from collections.abc import Iterator

from keepstep.graph import registry
from keepstep.options import CheckpointOptions
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.ranks.world import World
from keepstep.storage.relay import RelayStore, Server
from keepstep.storage.store import Store

_DEFAULT = CheckpointOptions()

_channels: set[str] = set()
_channels_lock = threading.Lock()


def all_ranks(options: CheckpointOptions | None) -> World:
    """The processes that this one runs with, whether or not it saves with them."""
    group = options and options.process_group
    registry.load_imported_frameworks()
    for capabilities in list(registry.capabilities.values()):
        if capabilities.world is not None and (found := capabilities.world(group)) is not None:
            return found
    if group is not None:
        raise TypeError(f"process_group takes a torch.distributed group, not {group!r}.")
    return World()


def world_of(options: CheckpointOptions | None) -> World:
    """The processes that save and restore together."""
    return World() if options and options.local else all_ranks(options)


def meet(world: World, options: CheckpointOptions | None, channel: str = "main") -> Rendezvous:
    """A meeting of a world, to be entered."""
    return Rendezvous(world, (options or _DEFAULT).timeout, channel)


def relays(rank: int, options: CheckpointOptions | None) -> bool:
    """Whether a rank leaves all its I/O to the first."""
    return bool(rank and options and options.io_device)


@contextlib.contextmanager
def reach(
    rendezvous: Rendezvous, store: Store, options: CheckpointOptions | None
) -> Iterator[Store]:
    """The store that this rank is to use during a meeting."""
    if rendezvous.size == 1 or not (options and options.io_device):
        yield store
    elif rendezvous.rank:
        yield RelayStore(store, rendezvous.call)
    else:
        with contextlib.closing(Server(store)) as server, rendezvous.sharing_errors():
            rendezvous.serve = server
            yield store


def take_channel() -> str:
    """On rank 0, a channel that no other background save is using."""
    with _channels_lock:
        free = next(name for n in itertools.count() if (name := f"save-{n}") not in _channels)
        _channels.add(free)
    return free


def free_channel(name: str) -> None:
    """Give a channel back."""
    _channels.discard(name)
