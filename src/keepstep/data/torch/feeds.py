"""Which feeds serve PyTorch's loaders, and those that other libraries make of them."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from keepstep.adapters.python.objects import has_state_dict
from keepstep.adapters.torch import private
from keepstep.data.keepers import Keeper, keeper_for
from keepstep.data.replay import Feed
from keepstep.data.stateful import StatefulFeed
from keepstep.data.torch import prepared, streams
from keepstep.data.torch.map_style import MapFeed
from keepstep.graph.attributes import package_of


def feeds_for(iterable: Any) -> list[Feed]:
    """See `Capabilities`. A loader that iterates in a way of its own is like any iterable."""
    if (inner := private.inside_fabric(iterable)) is not None:
        found = [*feeds_for(inner), Feed(inner)]
        for feed in found:
            feed.deliver, feed.knows_ranks = prepared.ThroughFabric(iterable), True
        return found
    if package_of(type(iterable)) == "accelerate" and hasattr(iterable, "base_dataloader"):
        return _for_accelerate(iterable)
    if not isinstance(iterable, DataLoader):
        return []
    defined_in = type(iterable).__iter__.__module__
    if defined_in.startswith("torchdata."):
        return _for_torchdata(iterable)
    return [_for_stock(iterable)] if defined_in == DataLoader.__module__ else []


def _for_stock(loader: DataLoader[Any]) -> Feed:
    if not isinstance(loader.dataset, IterableDataset):
        return MapFeed(loader)
    keeper = None if loader.num_workers else keeper_for(loader.dataset)  # Workers have copies.
    return _over_stream(Feed(loader) if keeper is None else StatefulFeed(loader, keeper), loader)


def _for_torchdata(loader: DataLoader[Any]) -> list[Feed]:
    if isinstance(loader.dataset, IterableDataset):
        return [_over_stream(StatefulFeed(loader, streams.TorchdataKeeper(loader)), loader)]
    by_state = StatefulFeed(loader, Keeper(loader))
    return [by_state] if has_state_dict(loader.dataset) else [MapFeed(loader), by_state]


def _over_stream(feed: Feed, loader: Any) -> Feed:
    feed.starting = streams.Starter(loader)
    return feed


def _for_accelerate(loader: Any) -> list[Feed]:
    inner = loader.base_dataloader
    if loader.use_stateful_dataloader:  # accelerate has begun a pass, just to ask for its state.
        private.drop_workers(inner)
    if type(loader).__name__ == "DataLoaderShard":
        feed = feeds_for(inner)[0]
        feed.deliver = prepared.ThroughAccelerate(loader)
        if isinstance(feed, StatefulFeed):
            feed.method, feed.replays_only = "replay", True
    else:  # One rank loads for all, so its wrapper is part of the pipeline.
        feed = _over_stream(Feed(loader), inner)
    found = [feed]
    if loader.use_stateful_dataloader:
        by_state = StatefulFeed(loader, Keeper(loader))
        by_state.keeper.loses = "the order of a shuffled epoch, and whether it has ended"
        by_state.may_fetch_ahead = False  # accelerate would see the epoch end too early.
        found.append(by_state)
    for each in found:
        each.knows_ranks = True
    return found
