"""Writes the `MismatchError` that lists every problem with its remedy, and the related warnings."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from keepstep.manifest.saved import SavedGraph
from keepstep.manifest.schema import ArrayRef, Atom, Entry, Node, Shape
from keepstep.match import suggest
from keepstep.match.suggest import LayerOrder
from keepstep.runtime.errors import MismatchError, listed, printable

CAST = "Pass cast=True to convert floating-point values to the live dtype."
TRANSFORM = (
    "Pass transform= to convert a saved array, or rename={path: None} and partial=True to "
    "leave a live one as it is."
)
RESIZE = "If the run itself has grown or shrunk a parameter or an array, pass its path as resize=."
KEEP_BOTH = "Pass all paths of a tied array as keep_live=, or none."
MARK = (
    "If each rank holds a part of one array, restore it on the world size that saved it, then call "
    "keepstep.mark_shard, and save again. For optimizer state, also track the optimizer itself, "
    "and not its state_dict(). To take one rank's values, use load(path, rank=)."
)
NO_MASTER = (
    "Make the weights float32, or pass cast=True to round the optimizer's state to their dtype."
)
UNMARKED = "it differed between the ranks that saved it, and had no mark"
TRACK_SHARDED = "Track the sharded optimizer itself, or have the wrapper hold it as an attribute."
UNTIE = "Untie the live values, or pass rename= to send both paths to one saved value."
TRACK_MODEL = "Track the model with its optimizer, so that its state can be matched by parameter."
SAME_OPTIMIZER = "Make the optimizer with the arguments that it had when it was saved."
STEP_FIRST = (
    "Take one optimizer step before restoring, on any batch, so that the optimizer makes those "
    "objects. The restore then overwrites what that step has changed."
)
REGROUP = "Group and order the optimizer's parameters as they were when saved."

_MOST_LINES = 10


class Problem(NamedTuple):
    """A live value that does not fit its saved value."""

    path: str
    text: str
    remedy: str = ""


class Missing(NamedTuple):
    """A live value that was not saved. It is an error only if `required`.

    `what` describes the value for the message, and `identity` is an array's `View.identity`.
    """

    path: str
    what: str
    identity: Hashable
    required: bool


def spec(dtype: str, shape: Shape | None) -> str:
    """Format a dtype and a shape, as in `float32[3, 4]`."""
    return f"{dtype}{'[?]' if shape is None else list(shape)}"


def describe(graph: SavedGraph, entry: Entry) -> str:
    """Describe a saved value in a few words."""
    if type(entry) is ArrayRef:
        return spec(graph.arrays[entry.index].dtype, graph.arrays[entry.index].shape)
    if (node := graph.node(entry)) is not None:
        return describe_node(node)
    return entry.kind if type(entry) is Atom else "None" if entry is None else type(entry).__name__


def describe_node(node: Node) -> str:
    """Describe a saved container or object in a few words."""
    info = node.info or {}
    name = str(info.get("class", "")).rpartition(".")[2]
    return str(info.get("signature") or info.get("type") or name or info.get("of") or node.kind)


def mismatch(
    source: str,
    problems: list[Problem],
    missing: list[Missing],
    unclaimed: dict[str, str],
    wrong_names: str = "",
    layer_order: LayerOrder | None = None,
) -> MismatchError:
    """Return one `MismatchError` that lists all problems, with advice on how to fix them.

    `source` is the checkpoint's path, and `unclaimed` describes the unused saved values by path.
    `wrong_names` is the advice to show if a top-level name seems to be wrong.
    """
    lines = [f"{source} does not fit the live objects. Nothing has changed."]
    lines += _section("Different", [(p.path, p.text) for p in problems])
    lines += _section("Live, and not saved", [(m.path, m.what) for m in missing])
    advice = (wrong_names, *(line for p in problems for line in p.remedy.splitlines()))
    remedies = dict.fromkeys(filter(None, advice))
    if missing:
        lines += _section("Saved, and not live", list(unclaimed.items()))
        suggestion = suggest.remedies({m.path: m.what for m in missing}, unclaimed, layer_order)
        if UNTIE not in remedies:  # A tied object has its values under only one of its paths.
            remedies.update(dict.fromkeys(suggestion.lines))
        if not (wrong_names or suggestion.shifted):
            remedies["Pass partial=True to leave what was not saved as it is."] = None
    error = MismatchError("\n".join([*lines, *remedies]))
    error.problems = [(p.path, p.text) for p in problems]
    error.problems += [(m.path, f"live {m.what}, not saved") for m in missing]
    return error


def _section(title: str, rows: list[tuple[str, str]]) -> list[str]:
    if not rows:
        return []
    lines = [f"{title} ({len(rows):,}):"]
    lines += [
        f"  {_short(path) or '(the root)'}: {_short(text)}" for path, text in rows[:_MOST_LINES]
    ]
    if rest := [path for path, _ in rows[_MOST_LINES:]]:
        lines.append(f"  and {len(rest):,} more, {suggest.summarize_prefixes(rest)}")
    return lines


def _short(text: str) -> str:
    return printable(text if len(text) <= 200 else f"{text[:120]}...{text[-60:]}")


def dropped_keys(path: str, dropped: list[str]) -> str:
    """Return the warning for live keys that a dict lost when it took its saved contents."""
    return f"Restoring {path or 'the root'!r} removed keys that were not saved: {listed(dropped)}."


def lost_class(name: str) -> str:
    """Return the warning for values of an unknown class, which came back as plain data."""
    return (
        f"Saved values of the class {name} came back as plain data, since no such class with "
        "the saved fields is known. Define it, and pass it to keepstep.register_adapter."
    )


def other_class(path: str, live: str, saved: str) -> str:
    """Return the warning for an object that loaded the state of another class."""
    return f"The {live} at {path!r} was given the state of a {saved}, which has other keys."


def no_parameter_values(optimizer: str, positions: list[str]) -> str:
    """Return the warning for unsaved parameters that only an optimizer holds."""
    return (
        f"Only {optimizer or 'the optimizer'} holds its parameters {listed(positions)}, and the "
        "checkpoint does not have their values. They keep their current values, so the resume may "
        "not be exact. Set them yourself after this restore. Later saves include them."
    )


def late_parameter(path: str) -> str:
    """Return the warning for a parameter held only by an optimizer that was built late."""
    return (
        f"Only an optimizer that was not built at the restore holds {path}, so it gets its saved "
        "value only now, and a gradient may have been computed without it. Track the variable "
        "itself, or build the optimizer before restoring."
    )


def not_in_file(lost: list[str]) -> str:
    """Return the warning for state that another library left out of its checkpoint."""
    return (
        f"The library that wrote this checkpoint left out {listed(lost)}. They keep their "
        "current values, so the resume may not be exact. If that is fine, pass them as keep_live=."
    )


def refuse_unmarked_shards(graph: SavedGraph, arrays: Iterable[int], source: str) -> None:
    """Raise rather than pass one rank's slice of a weight on as if it were the whole."""
    unmarked = graph.unmarked_shards
    if unmarked and (found := [unmarked[array] for array in arrays if array in unmarked]):
        raise MismatchError(
            f"In {source}, {listed(found)} differed between ranks, and had no mark. {MARK}"
        )
