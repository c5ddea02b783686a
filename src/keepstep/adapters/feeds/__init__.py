"""Feeds: the ways to start an epoch of some iterable at a given batch."""

from typing import Any

from keepstep.adapters.feeds.keepers import keeper_for
from keepstep.adapters.feeds.replay import Feed
from keepstep.adapters.feeds.stateful import StatefulFeed
from keepstep.graph import registry

__all__ = ["Feed", "feeds_for"]


def feeds_for(iterable: Any) -> list[Feed]:
    """The feeds that could serve an iterable, with the best first."""
    registry.load_imported_frameworks()
    for capabilities in list(registry.capabilities.values()):
        if capabilities.feeds is not None and (found := capabilities.feeds(iterable)):
            return found
    keeper = keeper_for(iterable)
    return [Feed(iterable) if keeper is None else StatefulFeed(iterable, keeper)]
