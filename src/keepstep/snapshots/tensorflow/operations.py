"""The operations that a TensorFlow snapshot may run. This is a safeguard, not a sandbox."""

import re
from collections.abc import Iterator
from typing import Any

from keepstep.runtime.errors import UnsupportedError
from keepstep.snapshots.tensorflow import private

# The only stateful operations allowed: variables, control flow, randomness and vocabularies.
_STATEFUL = re.compile(
    r"(Read|Assign|AssignAdd|AssignSub)VariableOp|Var(Handle|IsInitialized)Op|VariableShape"
    r"|Resource(Gather|Scatter|StridedSliceAssign)\w*|DestroyResourceOp|DisableCopyOnRead"
    r"|StatefulPartitionedCall|If|Case|While|DeviceIndex|Assert|CheckNumerics(V2)?"
    r"|Empty|DeepCopy|GuaranteeConst|TensorArray\w*|CudnnRNN\w*"
    r"|Random(Gamma|Poisson|Shuffle|StandardNormal|Uniform)(V2|Int)?|Multinomial|Rng\w*"
    r"|(Parameterized)?TruncatedNormal|StatelessRandomGetAlg|SampleDistortedBoundingBox(V2)?"
    r"|Stateful(RandomBinomial|StandardNormal|TruncatedNormal|Uniform)\w*"
    r"|(Anonymous)?HashTable(V2)?|InitializeTable(FromTextFile)?V2|LookupTable\w*V2"
)
# All stateless operations are allowed except these, which access files or run code although
# TensorFlow does not mark them as stateful.
_OUTSIDE = re.compile(r"File|Dataset|Debug|PyFunc|Reader|ImmutableConst|VocabRemapping")


def is_allowed(name: str) -> bool:
    """Whether an operation only computes, or fills a table from an asset."""
    stateful = private.is_stateful(name)
    if stateful is None:
        return False
    return bool(_STATEFUL.fullmatch(name)) if stateful else not _OUTSIDE.search(name)


def check(saved_model: bytes) -> None:
    """Raise `UnsupportedError` if any function that the loaded model can reach is not allowed."""
    (meta,) = private.parse(saved_model).meta_graphs
    if not meta.HasField("object_graph_def"):
        raise ValueError("it is a graph of TensorFlow 1")
    library = meta.graph_def.library
    functions = {function.signature.name: function for function in library.function}
    # This leaves out only the functions by which TensorFlow's own saver writes and reads.
    waiting = list(meta.object_graph_def.concrete_functions)
    waiting += [entry.gradient_func for entry in (*library.registered_gradients, *library.gradient)]
    while waiting:
        for node in getattr(functions.pop(waiting.pop(), None), "node_def", ()):
            if not is_allowed(node.op):
                raise UnsupportedError(
                    f"The operator {node.op} is not among those that a snapshot may run."
                )
            waiting += _called(node)


def _called(node: Any) -> Iterator[str]:
    for attribute in node.attr.values():
        yield from (function.name for function in (attribute.func, *attribute.list.func))
