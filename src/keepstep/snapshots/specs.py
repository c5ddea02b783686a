"""Input specs: building a lazy network from them, and using them as its example inputs."""

import weakref
from dataclasses import dataclass
from typing import Any

from keepstep.runtime.errors import MismatchError
from keepstep.snapshots import introspection, nested
from keepstep.snapshots.description import CALL, INITIAL_STATE, UnfaithfulError
from keepstep.snapshots.network import Network

_BATCH_SIZE = 2
# The size used for an axis of unknown size, such as a sequence's length.
_LENGTH = 8


@dataclass(frozen=True)
class Spec:
    """The shape of an array without its batch axis, and its framework's dtype."""

    shape: tuple[int, ...]
    dtype: Any


@dataclass(frozen=True)
class _Record:
    """A network's recorded input specs, and whether it also takes a recurrent state."""

    specs: tuple[object, ...]
    recurrent: bool


# By `id`, since modules need not be hashable, and an attribute would become part of their state.
_records: dict[int, _Record] = {}


def _is_spec(obj: object) -> bool:
    return hasattr(obj, "shape") and hasattr(obj, "dtype")


def _plain(spec: Any) -> Spec:
    return Spec(tuple(_LENGTH if size is None else int(size) for size in spec.shape), spec.dtype)


def _zeros(network: Network, specs: tuple[object, ...]) -> tuple[object, ...]:
    def batch(spec: Spec) -> object:
        return network.arrays.zeros((_BATCH_SIZE, *spec.shape), spec.dtype)

    return tuple(nested.mapped(specs, _is_spec, batch))


def build(network: Network, specs: Any) -> Any:
    """Run a network on zeros, record its input specs, and return the specs of its output."""
    given = tuple(specs) if type(specs) in (list, tuple) else (specs,)
    if not nested.leaves(given, _is_spec):
        raise TypeError(
            "specs must be a list with an item for each argument, made of things that have a "
            f"shape and a dtype, such as arrays. Got {specs!r}."
        )
    given = nested.mapped(given, _is_spec, _plain)
    args, parameters = _zeros(network, given), network.signature(CALL)
    assert parameters is not None
    recurrent = network.signature(INITIAL_STATE) is not None
    recurrent = recurrent and introspection.takes(parameters, len(args) + 1)
    try:
        state = (network.build(INITIAL_STATE, (_BATCH_SIZE,)),) if recurrent else ()
        output = network.build(CALL, args + state)
    except TypeError:
        if not (recurrent and introspection.takes(parameters, len(args))):
            raise
        # Its `*args` signature did not take a state after all.
        recurrent, output = False, network.build(CALL, args)
    if id(network.root) not in _records:
        weakref.finalize(network.root, _records.pop, id(network.root), None)
    _records[id(network.root)] = _Record(given, recurrent)

    def spec_of(leaf: Any) -> Spec | None:
        return None if hasattr(leaf, "log_prob") else Spec(tuple(leaf.shape)[1:], leaf.dtype)

    return nested.mapped(output, lambda obj: _is_spec(obj) or hasattr(obj, "log_prob"), spec_of)


def _record_of(module: object) -> _Record | None:
    """Return the input specs recorded by keepstep's `create_variables`, or else by Acme's."""
    if id(module) in _records:
        return _records[id(module)]
    signature = _unwrapped(getattr(module, "_input_signature", None))
    if not isinstance(signature, list | tuple) or not nested.leaves(signature, _is_spec):
        return None

    def without_batch(spec: Any) -> Spec:
        return Spec(_plain(spec).shape[1:], spec.dtype)

    specs = tuple(nested.mapped(signature, _is_spec, without_batch))
    # A recurrent core's state is its last input. It is dropped, since a network around the core has
    # a different state.
    recurrent = hasattr(module, INITIAL_STATE) and len(specs) > 1
    return _Record(specs[:-1] if recurrent else specs, recurrent)


def _unwrapped(tree: object) -> object:
    """A tree without the wrappers that a `tf.Module` puts around its lists, tuples and dicts."""
    tree = getattr(tree, "__wrapped__", tree)
    if isinstance(tree, dict):
        return {key: _unwrapped(item) for key, item in tree.items()}
    if not isinstance(tree, list | tuple):
        return tree
    items: list[Any] = list(map(_unwrapped, tree))
    if hasattr(tree, "_fields"):
        return type(tree)(*items)
    return items if isinstance(tree, list) else tuple(items)


def example_inputs(network: Network, given: tuple[object, ...] | None) -> tuple[object, ...]:
    """Return the given or recorded arguments, with the recurrent state added if it is missing."""
    parameters, recurrent = network.signature(CALL), False
    assert parameters is not None
    if given is None:
        recorded = (_record_of(part) for _, part in introspection.walk(network.root))
        if (record := next(filter(None, recorded), None)) is None:
            raise UnfaithfulError(
                "its inputs are not known. Pass example_inputs, or call "
                "keepstep.create_variables(network, specs) first"
            )
        given = _zeros(network, record.specs)
        recurrent = record.recurrent and introspection.takes(parameters, len(given) + 1)
    if network.signature(INITIAL_STATE) is not None and (recurrent or _lacks_one(network, given)):
        leaves = nested.leaves(given, _is_spec)
        size = next((leaf.shape[0] for leaf in leaves if len(leaf.shape)), None)
        if size is not None:
            state = network.probe(INITIAL_STATE, (int(size),))
            arrays = network.arrays
            return *given, nested.mapped(state, _is_spec, lambda s: arrays.zeros(s.shape, s.dtype))
    return given


def _lacks_one(network: Network, args: tuple[object, ...]) -> bool:
    """Return whether the network needs one more argument than `args`.

    The call is tried, since a signature with `*args` does not show the answer.
    """
    parameters = network.signature(CALL)
    assert parameters is not None
    if not introspection.takes(parameters, len(args) + 1):
        return False
    try:
        network.probe(CALL, nested.converted(args, network.arrays))
    except Exception as error:
        return isinstance(error, TypeError | MismatchError)
    return False
