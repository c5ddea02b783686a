"""Feeds: the ways to start an epoch of some iterable at a given batch."""

import sys
from importlib import import_module
from typing import Any

from keepstep.data.keepers import keeper_for
from keepstep.data.replay import Feed
from keepstep.data.stateful import StatefulFeed
from keepstep.graph import registry

__all__ = ["Feed", "feeds_for"]

# For each framework, the module whose `feeds_for` knows its data loaders.
_FRAMEWORKS = {"torch": "keepstep.data.torch.feeds", "tensorflow": "keepstep.data.tensorflow"}


def feeds_for(iterable: Any) -> list[Feed]:
    """The feeds that could serve an iterable, with the best first."""
    registry.load_imported_frameworks()
    for framework, module in _FRAMEWORKS.items():
        if sys.modules.get(framework) is not None:
            found: list[Feed] = import_module(module).feeds_for(iterable)
            if found:
                return found
    keeper = keeper_for(iterable)
    return [Feed(iterable) if keeper is None else StatefulFeed(iterable, keeper)]
