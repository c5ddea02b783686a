"""Feeds: the ways to start an epoch of some iterable at a given batch."""

import sys
from importlib import import_module
from typing import Any

from keepstep.data.accessors import accessor_for
from keepstep.data.replay import ResumeStrategy
from keepstep.data.stateful import StateStrategy
from keepstep.graph import registry

# For each framework, the module whose `strategies_for` knows its data loaders.
_FRAMEWORKS = {"torch": "keepstep.data.torch.strategies", "tensorflow": "keepstep.data.tensorflow"}


def strategies_for(iterable: Any) -> list[ResumeStrategy]:
    """The feeds that could serve an iterable, with the best first."""
    registry.load_imported_frameworks()
    for framework, module in _FRAMEWORKS.items():
        if sys.modules.get(framework) is not None:
            found: list[ResumeStrategy] = import_module(module).strategies_for(iterable)
            if found:
                return found
    accessor = accessor_for(iterable)
    return [ResumeStrategy(iterable) if accessor is None else StateStrategy(iterable, accessor)]
