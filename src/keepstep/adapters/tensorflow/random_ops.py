"""Detects the use of stateful random ops such as `tf.random.normal`, whose state cannot be saved.

Their RNG state lives inside the kernels. Only seeded ops count, since without a seed no two runs
agree, whether or not they were interrupted.
"""

from collections.abc import Callable

import tensorflow as tf

from keepstep.adapters.tensorflow import private
from keepstep.graph.registry import HiddenDraws

_RANDOM_OPS = {
    *("Multinomial", "ParameterizedTruncatedNormal", "RandomGamma", "RandomPoissonV2"),
    *("RandomShuffle", "RandomStandardNormal", "RandomUniform", "RandomUniformInt"),
    *("SampleDistortedBoundingBoxV2", "TruncatedNormal"),
}


def _eager_seed_state() -> object:
    """Return a value that changes whenever an eager random op takes a seed."""
    seeds = private.eager_seeds()
    return None if seeds is None else seeds.getstate()


def _functions(is_tracked: Callable[[object], bool]) -> list[str]:
    """Return the names of traced functions that use a tracked variable and a seeded random op."""

    def uses_seeded_op(graph: tf.Graph) -> bool:
        if not any(map(is_tracked, _variables(graph))):
            return False
        definition = graph.as_graph_def()
        called = (node for function in definition.library.function for node in function.node_def)
        nodes = [*definition.node, *called]
        # The trace that creates variables draws their initial values, and is not called again.
        makes_variables = any(node.op == "VarIsInitializedOp" for node in nodes)
        return not makes_variables and any(map(_is_seeded_op, nodes))

    return private.traced_functions(uses_seeded_op)


def _variables(graph: tf.Graph) -> list[tf.Variable]:
    try:
        return list(graph.variables)
    except AssertionError:  # A variable has been deleted, so the function can no longer be called.
        return []


def _is_seeded_op(node: tf.compat.v1.NodeDef) -> bool:
    return node.op in _RANDOM_OPS and bool(node.attr["seed"].i or node.attr["seed2"].i)


HIDDEN_DRAWS = HiddenDraws(private.eager_seeds, _eager_seed_state, _functions)
