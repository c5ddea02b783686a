"""The table of tracked objects that a notebook shows for a `Checkpoint` or a manager."""

import html
from collections.abc import Container, Hashable
from typing import Any, Protocol

from keepstep.graph import sizes
from keepstep.runtime.errors import printable
from keepstep.runtime.log import byte_count

_MOST_ROWS, _MOST_CHARACTERS = 50, 300
_COLUMNS = {"Name": "left", "Type": "left", "Arrays": "right", "Size": "right", "Notes": "left"}


class _Tracked(Protocol):
    """A `Checkpoint`, whose module imports this one. Its named objects are its `__dict__`."""

    root: Any


def html_table(heading: str, checkpoint: _Tracked, hidden: Container[str] = ()) -> str:
    """Return a table with a row for each object of a `Checkpoint`. The heading is plain text."""
    named = [] if checkpoint.root is None else [("root", checkpoint.root)]
    named += [(name, obj) for name, obj in vars(checkpoint).items() if name not in hidden]
    shown, rows = named[:_MOST_ROWS], []
    arrays: dict[Hashable, int] = {}
    is_partial = len(named) > _MOST_ROWS
    for (name, obj), size in zip(shown, sizes.measure_each(shown), strict=True):
        arrays |= size.arrays
        is_unfinished = size.is_cut_short or size.has_unread_state
        is_partial |= is_unfinished
        amounts = _amounts(size.arrays, is_unfinished) if size.arrays else ("", "")
        rows.append(_row("td", name, type(obj).__name__, *amounts, _notes(obj, size)))
    if len(named) > _MOST_ROWS:
        rows.append(_row("td", f"... and {len(named) - _MOST_ROWS:,} more", "", "", "", ""))
    total = _row("th", "Total", "", *_amounts(arrays, is_partial), "")
    # The classes stop Jupyter from typesetting a name between dollar signs as a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{_text(heading)}</b></p><table>'
        f"<thead>{_row('th', *_COLUMNS)}</thead><tbody>{''.join(rows)}</tbody>"
        f"<tfoot>{total}</tfoot></table></div>"
    )


def _amounts(arrays: dict[Hashable, int], is_lower_bound: bool) -> tuple[str, str]:
    prefix = "≥ " if is_lower_bound else ""
    return f"{prefix}{len(arrays):,}", prefix + byte_count(sum(arrays.values()))


def _notes(obj: object, size: sizes.Size) -> str:
    if size.refusal:
        return size.refusal
    if size.view is not None:
        shape = size.view.shape
        return "Not built yet" if shape is None else f"{size.view.dtype}{list(shape)}"
    if size.is_cut_short:
        return f"Only the first {size.visited:,} objects were measured"
    if size.has_unread_state:
        return "Has state that is not measured until a save"
    is_short = type(obj) in (bool, float) or (type(obj) is int and obj.bit_length() <= 64)
    return repr(obj) if is_short else ""


def _row(tag: str, *cells: str) -> str:
    aligned = zip(cells, _COLUMNS.values(), strict=True)
    parts = (f'<{tag} style="text-align: {side}">{_text(cell)}</{tag}>' for cell, side in aligned)
    return f"<tr>{''.join(parts)}</tr>"


def _text(text: str) -> str:
    if len(text) > _MOST_CHARACTERS:
        text = text[: _MOST_CHARACTERS - 3] + "..."
    return html.escape(printable(text))
