"""Finding the other ranks of a job, and how each rank accesses storage."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

from keepstep.graph import registry
from keepstep.options import CheckpointOptions
from keepstep.ranks.rendezvous import Answer, Rendezvous
from keepstep.ranks.world import World
from keepstep.storage.relay import RelayStore, Server
from keepstep.storage.store import Store

T = TypeVar("T")

# The channels in use, each with a token that identifies its user. There is no lock, since a signal
# handler that saves could deadlock on it.
_channels: dict[str, object] = {}


def all_ranks(options: CheckpointOptions | None) -> World:
    """Return all processes of the job or process group, even if `options.local` is set."""
    group = options and options.process_group
    registry.load_imported_frameworks()
    for capabilities in list(registry.capabilities.values()):
        if capabilities.world is not None and (found := capabilities.world(group)) is not None:
            return found
    if group is not None:
        raise TypeError(f"process_group takes a torch.distributed group, not {group!r}.")
    return World()


def world_of(options: CheckpointOptions | None) -> World:
    """Return the processes that save and restore together: only this one if `options.local`."""
    return World() if options and options.local else all_ranks(options)


def new_rendezvous(
    options: CheckpointOptions | None, world: World | None = None, channel: str = "main"
) -> Rendezvous:
    """Create the object through which the ranks exchange messages during one operation.

    `world` defaults to the processes that save and restore together. Operations that run at the
    same time need different values of `channel`, which keeps their messages apart.
    """
    return Rendezvous(world or world_of(options), (options or CheckpointOptions).timeout, channel)


def decide(options: CheckpointOptions | None, label: str, work: Callable[[], T]) -> T:
    """Run `work` on rank 0, and return its result or raise its error on all ranks.

    `label` names the operation, such as `"naming a save"`.
    """
    with new_rendezvous(options) as rendezvous:
        return rendezvous.decide(label, work)


def on_any_rank(options: CheckpointOptions | None, label: str, mine: bool) -> bool:
    """Return whether any rank passes true. All ranks call this, and wait for each other."""
    if world_of(options).size == 1:
        return mine
    with new_rendezvous(options) as rendezvous:
        return bool(rendezvous.round(label, mine, lambda sent: Answer(any(sent)))[0])


def is_relayed(options: CheckpointOptions | None) -> bool:
    """Whether `io_device` is set, so that rank 0 does the I/O for all ranks."""
    return bool(options and options.io_device)


def relays(rank: int, options: CheckpointOptions | None) -> bool:
    """Whether this rank sends all its I/O through rank 0."""
    return rank > 0 and is_relayed(options)


@contextlib.contextmanager
def store_for_rank(
    rendezvous: Rendezvous, store: Store, options: CheckpointOptions | None
) -> Iterator[Store]:
    """Yield the store through which this rank reads and writes during a rendezvous.

    It is `store` itself, unless `io_device` is set. The other ranks then get a proxy, whose
    requests rank 0 runs on its own store.
    """
    if rendezvous.size == 1 or not is_relayed(options):
        yield store
    elif rendezvous.rank:
        yield RelayStore(store, rendezvous.call)
    else:
        with contextlib.closing(Server(store)) as server, rendezvous.sharing_errors():
            rendezvous.serve = server
            yield store


def take_channel() -> str:
    """On rank 0, reserve a name for a background save's messages that no other save is using."""
    user = object()
    names = (f"save-{number}" for number in itertools.count())
    return next(name for name in names if _channels.setdefault(name, user) is user)


def free_channel(name: str) -> None:
    """Release a channel that `take_channel` has reserved."""
    _channels.pop(name, None)
