"""What keepstep's adapters know about a trainer's live objects."""

from collections.abc import Mapping

from keepstep import pending
from keepstep.adapters.python.objects import has_state_dict as has_state_dict
from keepstep.graph import optimizer_helpers, registry
from keepstep.graph.adapter import (
    WatchesGradients,
)
from keepstep.graph.digest import digest
from keepstep.graph.introspection import attributes_of
from keepstep.graph.registry import class_name as class_name


def identity(obj: object) -> int:
    """Return an id that `obj` shares with its wrappers, such as `DistributedDataParallel`."""
    return id(registry.resolve(obj, "")[1] if registry.knows(type(obj)) else obj)


def differ(first: object, second: object) -> bool:
    """Return whether saves of two objects would differ in any bit."""
    return digest(first) != digest(second)


def deliver_pending() -> None:
    """Give the variables that have been created since a restore their saved values now."""
    pending.deliver_to_new_objects()


def watch_steps(optimizer: object) -> None:
    """Start to record which gradients the optimizer's steps use, for `has_unused_gradients`."""
    adapter, resolved = registry.resolve(optimizer, "")
    if isinstance(adapter, WatchesGradients):
        adapter.watch_steps(resolved)


def has_unused_gradients(optimizer: object) -> bool:
    """Return whether one of the optimizer's parameters has a gradient that no step has used."""
    adapter, resolved = registry.resolve(optimizer, "")
    if not isinstance(adapter, WatchesGradients):
        return False
    return adapter.unused_gradient(resolved, ()) is not None


class HelperObjects:
    """Takes apart and rebuilds helper objects, such as the projector in GaLore's optimizer state.

    keepstep never imports a module that a checkpoint names. So a helper can be rebuilt only if its
    class is registered, or is in the same package as an already imported subclass of `owner_base`.

    Args:
        owner_base: The base class of the objects that hold the helpers.
    """

    def __init__(self, owner_base: type) -> None:
        self._classes = optimizer_helpers.HelperClasses(registry.subclasses(owner_base))

    def attributes(self, obj: object) -> Mapping[str, object] | None:
        """Return the attributes of `obj` if it is a helper that can be rebuilt, or else `None`."""
        is_helper = optimizer_helpers.is_candidate(obj) and self._classes.allows(type(obj))
        return attributes_of(obj) if is_helper else None

    def rebuild(self, name: str, attributes: Mapping[str, object]) -> object | None:
        """Create a helper from its attributes, given the `class_name` of its class as `name`.

        Returns `None` if no such class is known.
        """
        if (cls := self._classes.find(name)) is None:
            return None
        helper: object = optimizer_helpers.ADAPTER.create(None, cls, {}, {})
        optimizer_helpers.ADAPTER.update(helper, dict(attributes.items()))
        return helper
