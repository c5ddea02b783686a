"""The adapter for torchdata's loaders."""

from keepstep.adapters.python.objects import StateDictAdapter
from keepstep.graph import registry

_LOADERS = {
    "torchdata.stateful_dataloader.stateful_dataloader.StatefulDataLoader",
    "torchdata.nodes.loader.Loader",
}


class LoaderAdapter(StateDictAdapter):
    """Keeps the checks from calling a `state_dict` that would change the run.

    Outside a pass, that call starts the next one, which draws a seed from the global RNG.
    """

    is_comparable = False


def is_loader(cls: type) -> bool:
    """Whether a class is one of torchdata's loaders."""
    return not _LOADERS.isdisjoint(registry.mro_names(cls))
