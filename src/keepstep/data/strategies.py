"""Choosing the resume strategies for an iterable."""

import sys
from importlib import import_module

from keepstep.data.accessors import accessor_for
from keepstep.data.replay import ResumeStrategy
from keepstep.data.stateful import StateStrategy
from keepstep.graph import registry

# For each framework, the module whose `strategies_for` knows that framework's data loaders. The
# module is imported only if the program has imported the framework.
_FRAMEWORKS = {"torch": "keepstep.data.torch.strategies", "tensorflow": "keepstep.data.tensorflow"}


def strategies_for(iterable: object) -> list[ResumeStrategy]:
    """Return the strategies that can resume `iterable`, best first."""
    registry.load_imported_frameworks()
    for framework, module in _FRAMEWORKS.items():
        if sys.modules.get(framework) is not None:
            found: list[ResumeStrategy] = import_module(module).strategies_for(iterable)
            if found:
                return found
    accessor = accessor_for(iterable)
    return [ResumeStrategy(iterable) if accessor is None else StateStrategy(iterable, accessor)]
