"""Choosing the strategies for PyTorch's loaders, and those of torchdata, accelerate and Fabric."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from keepstep.adapters.python.objects import has_state_dict
from keepstep.adapters.torch import private
from keepstep.data.accessors import StateAccessor, accessor_for
from keepstep.data.replay import ResumeStrategy
from keepstep.data.stateful import StateStrategy
from keepstep.data.torch import iterable_style, prepared_loaders
from keepstep.data.torch.map_style import IndexStrategy
from keepstep.graph.introspection import package_of


def strategies_for(iterable: Any) -> list[ResumeStrategy]:
    """Return the strategies for a loader, best first.

    The list is empty for any other iterable, and for a `DataLoader` subclass with its own
    `__iter__`. Those get the general strategies.
    """
    if (inner := private.inside_fabric(iterable)) is not None:
        found = [*strategies_for(inner), ResumeStrategy(inner)]
        for strategy in found:
            strategy.wrap_batches, strategy.is_sharded = (
                prepared_loaders.FabricWrapper(iterable),
                True,
            )
        return found
    if package_of(type(iterable)) == "accelerate" and hasattr(iterable, "base_dataloader"):
        return _for_accelerate(iterable)
    if not isinstance(iterable, DataLoader):
        return []
    defined_in = type(iterable).__iter__.__module__
    if defined_in.startswith("torchdata."):
        return _for_torchdata(iterable)
    return [_for_data_loader(iterable)] if defined_in == DataLoader.__module__ else []


def _for_data_loader(loader: DataLoader[Any]) -> ResumeStrategy:
    if not isinstance(loader.dataset, IterableDataset):
        return IndexStrategy(loader)
    # Workers iterate over copies of the dataset, so its state here would be stale.
    accessor = None if loader.num_workers else accessor_for(loader.dataset)
    return _over_stream(
        ResumeStrategy(loader) if accessor is None else StateStrategy(loader, accessor), loader
    )


def _for_torchdata(loader: DataLoader[Any]) -> list[ResumeStrategy]:
    if isinstance(loader.dataset, IterableDataset):
        return [
            _over_stream(StateStrategy(loader, iterable_style.TorchdataAccessor(loader)), loader)
        ]
    by_state = StateStrategy(loader, StateAccessor(loader))
    return [by_state] if has_state_dict(loader.dataset) else [IndexStrategy(loader), by_state]


def _over_stream(strategy: ResumeStrategy, loader: Any) -> ResumeStrategy:
    """Set a strategy up for a loader over an `IterableDataset`, and return the strategy."""
    strategy.pass_context = iterable_style.StreamPassSetup(loader)
    return strategy


def _for_accelerate(loader: Any) -> list[ResumeStrategy]:
    inner = loader.base_dataloader
    if loader.use_stateful_dataloader:  # accelerate has started a pass only to read its state.
        private.drop_workers(inner)
    if type(loader).__name__ == "DataLoaderShard":
        strategy = strategies_for(inner)[0]
        strategy.wrap_batches = prepared_loaders.AccelerateWrapper(loader)
        if isinstance(strategy, StateStrategy):
            strategy.method, strategy.replays_only = "replay", True
    else:  # One rank loads for all ranks, so accelerate's wrapper is part of the pipeline.
        strategy = _over_stream(ResumeStrategy(loader), inner)
    found = [strategy]
    if loader.use_stateful_dataloader:
        by_state = StateStrategy(loader, StateAccessor(loader))
        by_state.accessor.omits = "the order of a shuffled epoch, and whether it has ended"
        by_state.may_fetch_ahead = False  # accelerate would see the epoch end too early.
        found.append(by_state)
    for each in found:
        each.is_sharded = True
    return found
