"""Finding the draws of `tf.random.normal` and its kind, whose streams live inside the kernels.

Only seeded ones count. Without a seed no two runs agree, broken or not.
"""

from collections.abc import Callable
from typing import Any

from keepstep.adapters.tensorflow import private
from keepstep.graph.registry import HiddenDraws

_DRAWING = {
    *("Multinomial", "ParameterizedTruncatedNormal", "RandomGamma", "RandomPoissonV2"),
    *("RandomShuffle", "RandomStandardNormal", "RandomUniform", "RandomUniformInt"),
    *("SampleDistortedBoundingBoxV2", "TruncatedNormal"),
}


def _eager_mark() -> object:
    seeds = private.eager_seeds()
    return None if seeds is None else seeds.getstate()


def _functions(is_tracked: Callable[[object], bool]) -> list[str]:
    def draws(graph: Any) -> bool:
        if not any(map(is_tracked, _variables(graph))):
            return False
        definition = graph.as_graph_def()
        called = (node for function in definition.library.function for node in function.node_def)
        nodes = [*definition.node, *called]
        # The trace that makes variables draws their first values, and is not called again.
        makes_variables = any(node.op == "VarIsInitializedOp" for node in nodes)
        return not makes_variables and any(map(_is_seeded_draw, nodes))

    return private.traced_functions(draws)


def _variables(graph: Any) -> list[Any]:
    try:
        return list(graph.variables)
    except AssertionError:  # One of them is gone, so the function can no longer be called.
        return []


def _is_seeded_draw(node: Any) -> bool:
    return node.op in _DRAWING and bool(node.attr["seed"].i or node.attr["seed2"].i)


HIDDEN_DRAWS = HiddenDraws(private.eager_seeds, _eager_mark, _functions)
