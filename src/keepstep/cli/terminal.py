"""Formatting the command's output. All text from a file passes through `printable` here."""

import json
import math
import os
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import typer

from keepstep.runtime.errors import printable

FINE, FAILURE, MISUSE = 0, 1, 2
_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


class Styled(NamedTuple):
    """Text with a colour, or `bold` or `dim`."""

    text: str
    style: str = ""


Cell = str | Styled


@dataclass
class CommandResult:
    """A command's result: text lines for people, `data` for `--json`, and the exit status."""

    lines: list[str]
    data: dict[str, Any]
    status: int = FINE


def paint(cell: Cell) -> str:
    """Escape and colour a cell. `echo` removes the colour again if it is not wanted."""
    text, style = (cell, "") if isinstance(cell, str) else cell
    text = printable(text)
    if not (style and text):
        return text
    colour = None if style in ("bold", "dim") else style
    return typer.style(text, fg=colour, bold=style == "bold" or None, dim=style == "dim" or None)


def table(rows: Sequence[Sequence[Cell]], right: Iterable[int] = ()) -> list[str]:
    """Format rows as aligned columns. The columns whose indices are in `right` align right."""
    right = set(right)
    widths = [[_width(cell) for cell in row] for row in rows]
    columns = [0] * max(map(len, rows), default=0)
    for row in widths:
        for column, width in enumerate(row):
            # The last cell of a row may overflow its column, so one long value does not widen the
            # table.
            if column < len(row) - 1 or column in right:
                columns[column] = max(columns[column], width)
    lines = []
    for cells, row in zip(rows, widths, strict=True):
        padded = [
            " " * (full - own) + paint(cell) if i in right else paint(cell) + " " * (full - own)
            for i, (cell, own, full) in enumerate(zip(cells, row, columns, strict=False))
        ]
        lines.append("  ".join(padded).rstrip())
    return lines


def _width(cell: Cell) -> int:
    text = printable(cell if isinstance(cell, str) else cell.text)
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def echo(lines: Iterable[str], *, errors: bool = False) -> None:
    """Print lines, in colour only on a terminal."""
    colour = False if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb" else None
    typer.echo("\n".join(lines), err=errors, color=colour)


def as_json(data: object) -> str:
    """Encode data as strict JSON, with `"nan"`, `"inf"` and `"-inf"` for non-finite numbers."""

    def strict(value: Any) -> object:
        if isinstance(value, dict):
            return {str(key): strict(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(strict, value))
        if hasattr(value, "dtype"):
            value = value.item()
        if isinstance(value, float):
            return value if math.isfinite(value) else str(value)
        if isinstance(value, bytes):
            return value.decode(errors="backslashreplace")
        if isinstance(value, int) and value.bit_length() > 1024:
            return hex(value)
        return value if value is None or isinstance(value, int | str) else str(value)

    return json.dumps(strict(data), indent=2)


def number(value: float | None) -> str:
    """Format a number, with four significant digits if it is a float."""
    return "" if value is None else str(value) if isinstance(value, int) else f"{value:.4g}"


def duration(seconds: float) -> str:
    """Format a length of time in one unit, such as `90 s` or `3 h`."""
    seconds = max(seconds, 0)
    unit, length = next((pair for pair in _UNITS if seconds >= 2 * pair[1]), _UNITS[-1])
    return f"{seconds // length:.0f} {unit}"


def age(moment: float | None) -> str:
    """Format how long ago a moment was, which is given in seconds since the epoch."""
    return "" if moment is None or not math.isfinite(moment) else duration(time.time() - moment)


def counted(count: int, noun: str) -> str:
    """Format a count with its noun, such as `1 array` or `1,200 arrays`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def brief(value: object) -> str:
    """Format a plain value, shortened if it is long."""
    if isinstance(value, list) and len(value) > 6:
        return f"[{', '.join(map(brief, value[:3]))}, ... {len(value):,} in all]"
    try:
        text = str(value) if hasattr(value, "dtype") else repr(value)
    except ValueError:  # An integer of thousands of digits.
        text = f"a huge {type(value).__name__}"
    return text if len(text) <= 60 else f"{text[:57]}..."


def short_path(path: str) -> str:
    """Return the path relative to the working directory, if it is below that directory."""
    try:
        return path.removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:
        return path


def has_unicode() -> bool:
    """Whether the output can show characters beyond ASCII."""
    return "utf" in (sys.stdout.encoding or "").lower()


def sparkline(values: Sequence[float | None], most: int = 60) -> str:
    """Draw one character per value, subsampled to at most `most`. A missing value is a space."""
    bars = "▁▂▃▄▅▆▇█" if has_unicode() else "_.-~=+*#"
    if len(values) > most:
        values = [values[i * (len(values) - 1) // (most - 1)] for i in range(most)]
    # The values are halved, so that the difference between the largest floats cannot overflow.
    halves = [v / 2 if v is not None and math.isfinite(v) else None for v in values]
    known = [half for half in halves if half is not None]
    low, span = min(known, default=0), max(known, default=0) - min(known, default=0)
    return "".join(
        " " if half is None else bars[round((half - low) / span * 7) if span else 3]
        for half in halves
    )
