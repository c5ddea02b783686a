"""How keys are written in a path, such as `model/layers/0`. Each key becomes one *segment*.

Different keys of one container always give different segments.
"""

import re
from urllib.parse import quote

from keepstep.manifest.schema import Atom, Key, Node

# The kind of node whose keys are complete names, which appear in a path without escaping.
FLAT = "flat"
# The `info` key of a module node that was built from a state dict, and its two values: `OUTER` for
# the state dict itself, and `INNER` for a level that its dotted keys imply.
DOTTED, OUTER, INNER = "dotted", "outer", "inner"
# An `info` key of the root of a graph that TensorFlow wrote. TensorFlow tracks objects and not
# paths, so a value counts as restored once it has been restored through any path.
BY_OBJECT = "by_object"
# The `info` key that lists the positions of a model's layers in the order that data flows through
# them.
FLOW = "flow"
# An `info` key of a dict from a format that converts all keys to strings.
TEXT_KEYS = "text_keys"
# An `info` key of a node whose names can only be interpreted with the live model. It names the
# library whose layout the node has.
LAYOUT = "layout"
# Children that keepstep adds to an object's own state. A checkpoint may lack them.
METRIC_STATE, INNER_OPTIMIZERS = "_metric_state", "_inner_optimizers"
ADDED = (METRIC_STATE, INNER_OPTIMIZERS)
# The child of an optimizer that holds, by position, the parameters that no other object holds.
PARAMETER_VALUES = "_parameter_values"
# The slot with the copy of a weight that a mixed-precision optimizer updates.
MASTER_WEIGHT = "_master_weight"

_SPECIAL = re.compile(r"[%/]|\A\[(?=.*\]\Z)", re.DOTALL)


def spell(key: Key) -> str:
    """Return the path segment for a key.

    A string is used as it is, with `%` and `/` percent-encoded. Any other key, and the empty
    string, is put in square brackets. To avoid a clash, a string that is itself in square brackets
    has its opening bracket encoded.
    """
    if type(key) is str and key:
        if "/" in key or "%" in key or key[0] == "[":
            return _SPECIAL.sub(lambda found: quote(found[0], safe=""), key)
        return key
    return "[" + _literal(key).replace("%", "%25").replace("/", "%2F") + "]"


def _literal(key: Key) -> str:
    if not isinstance(key, Atom):
        return repr(key)
    if key.kind == "enum":
        return key.text  # The module is left out, since its name differs when a script is imported.
    parts = ", ".join(map(_literal, key.parts))
    if key.kind == "tuple":
        return f"({parts},)" if len(key.parts) == 1 else f"({parts})"
    return f"{key.kind}({', '.join(filter(None, (key.text and repr(key.text), parts)))})"


def segments(kind: str, keys: list[Key] | None, length: int) -> list[str]:
    """The path segments of a container's children."""
    if keys is None:
        return list(map(str, range(length)))
    if kind == FLAT:
        return list(map(str, keys))
    return list(map(spell, keys))


def segments_of(node: Node) -> list[str]:
    """The path segments of a saved node's children."""
    return segments(node.kind, node.keys, len(node.values))


def segment_at(node: Node, position: int) -> str:
    """The path segment of one child of a saved node."""
    if node.keys is None:
        return str(position)
    return segments(node.kind, [node.keys[position]], 1)[0]


def join(path: str, segment: str) -> str:
    """The path of a child. The root's path is empty."""
    return f"{path}/{segment}" if path else segment


def is_under(path: str, prefix: str) -> bool:
    """Whether `path` is `prefix` or lies below it."""
    return not prefix or path == prefix or path.startswith(prefix + "/")


def is_dotted(node: Node) -> bool:
    """Whether a module node was built by nesting the dotted keys of a state dict."""
    return node.kind == "module" and node.keys is not None and DOTTED in (node.info or ())
