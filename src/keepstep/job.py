"""Finding the other ranks of a job, and the way from each to the store."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

from keepstep.graph import registry
from keepstep.options import CheckpointOptions
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.ranks.world import World
from keepstep.storage.relay import RelayStore, Server
from keepstep.storage.store import Store

T = TypeVar("T")

# The channels in use, each with an object that stands for its user. There is no lock, since a
# signal handler that saves could find it held.
_channels: dict[str, object] = {}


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


def meet(
    options: CheckpointOptions | None, world: World | None = None, channel: str = "main"
) -> Rendezvous:
    """A rendezvous to enter, by default of the processes that save and restore together."""
    return Rendezvous(world or world_of(options), (options or CheckpointOptions).timeout, channel)


def decide(options: CheckpointOptions | None, label: str, work: Callable[[], T]) -> T:
    """Have rank 0 do something, and give all ranks its result or its error."""
    with meet(options) as rendezvous:
        return rendezvous.decide(label, work)


def is_relayed(options: CheckpointOptions | None) -> bool:
    """Whether the first rank does the I/O of all."""
    return bool(options and options.io_device)


def relays(rank: int, options: CheckpointOptions | None) -> bool:
    """Whether a rank leaves all its I/O to the first."""
    return rank > 0 and is_relayed(options)


@contextlib.contextmanager
def reach(
    rendezvous: Rendezvous, store: Store, options: CheckpointOptions | None
) -> Iterator[Store]:
    """The store that this rank is to use during a rendezvous."""
    if rendezvous.size == 1 or not is_relayed(options):
        yield store
    elif rendezvous.rank:
        yield RelayStore(store, rendezvous.call)
    else:
        with contextlib.closing(Server(store)) as server, rendezvous.sharing_errors():
            rendezvous.serve = server
            yield store


def take_channel() -> str:
    """On rank 0, a channel that no other background save is using."""
    user = object()
    names = (f"save-{number}" for number in itertools.count())
    return next(name for name in names if _channels.setdefault(name, user) is user)


def free_channel(name: str) -> None:
    """Give a channel back."""
    _channels.pop(name, None)
