"""How keys are spelled in a path. Different keys of one container never share a spelling."""

import re
from urllib.parse import quote

from keepstep.manifest.schema import Atom, Key, Node

# The kind of node whose keys are whole names, which stand in a path as they were given.
FLAT = "flat"
# In the `info` of a module that stands for a state dict, or for a level that its dots imply.
DOTTED, OUTER, INNER = "dotted", "outer", "inner"
# In the `info` of the root of a graph that TensorFlow wrote. It tracks objects and not paths, so
# a value is used once any path to it is.
BY_OBJECT = "by_object"
# In the `info` of a stack of layers: their numbers, in the order in which data reaches them.
FLOW = "flow"
# In the `info` of a dict from a format that has turned all keys into text.
TEXT_KEYS = "text_keys"
# In the `info` of a node whose names only a live model can make sense of: whose layout it is in.
LAYOUT = "layout"
# Children that keepstep adds to an object's own state. A checkpoint may lack them.
METRIC_STATE, INNER_OPTIMIZERS = "_metric_state", "_inner_optimizers"
ADDED = (METRIC_STATE, INNER_OPTIMIZERS)
# The child of an optimizer with the parameters that nothing else holds, by their position.
PARAMETER_VALUES = "_parameter_values"

_SPECIAL = re.compile(r"[%/]|\A\[(?=.*\]\Z)", re.DOTALL)


def spell(key: Key) -> str:
    """A key as one segment of a path.

    A string stands as it is, with `%` and `/` percent-encoded. Any other key, and the empty
    string, stands in square brackets; so a string in brackets has its first one encoded.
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
        return key.text  # Without its module, which differs when a script is imported.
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
    """Whether a node's names, joined with dots, are the keys of a state dict."""
    return node.kind == "module" and node.keys is not None and DOTTED in (node.info or ())
