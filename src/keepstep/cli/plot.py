"""Drawing a metric as a line plot in the terminal."""

from collections.abc import Collection, Sequence
from itertools import pairwise

from keepstep.cli import terminal
from keepstep.cli.terminal import Styled
from keepstep.timeline.records import Point

NOT_FINITE, RESUMED = "!", "^"
_LABEL_WIDTH = 10
# A Braille character has two columns of four dots. These are their bits, by row and column.
_BRAILLE, _DOTS = 0x2800, ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))


def line_plot(
    points: Sequence[Point], steps: tuple[int, int], resumes: Collection[int], width: int, rows: int
) -> list[str]:
    """Plot points between two steps. Where several share a column, their mean is drawn.

    The horizontal axis marks the steps in `resumes`, and those with NaN or infinity.
    """
    columns, (first, last) = max(width - _LABEL_WIDTH - 2, 8), steps

    def x_of(step: int) -> int:
        return (min(max(step, first), last) - first) * (2 * columns - 1) // max(last - first, 1)

    fancy = terminal.has_unicode()
    axis = ["─" if fancy else "-"] * columns
    for step in resumes:
        if first <= step <= last:
            axis[x_of(step) // 2] = RESUMED
    means: dict[int, float] = {}
    counts: dict[int, int] = {}
    for point in points:
        summary, x = point.summary, x_of((point.first + point.last) // 2)
        if summary.finite < point.count:
            axis[x // 2] = NOT_FINITE
        if summary.finite:
            counts[x] = counts.get(x, 0) + summary.finite
            share = summary.finite / counts[x]
            # The values are quartered, so that no difference between them can overflow.
            means[x] = means.get(x, 0.0) * (1 - share) + summary.mean / 4 * share
    low, high = min(means.values(), default=0.0), max(means.values(), default=0.0)
    rows = 0 if not means else 1 if terminal.number(low * 4) == terminal.number(high * 4) else rows
    cells = [[0] * columns for _ in range(rows)]
    top = 4 * rows - 1
    corners = [
        (x, round((high - mean) / (high - low) * top) if rows > 1 else 1)
        for x, mean in sorted(means.items())
    ]
    for (x0, y0), (x1, y1) in pairwise([*corners[:1], *corners]):
        is_gap = x1 - x0 > 1 and NOT_FINITE in axis[x0 // 2 : x1 // 2 + 1]
        length = max(x1 - x0, abs(y1 - y0), 1)
        for i in [length] if is_gap else range(length + 1):
            x, y = x0 + round((x1 - x0) * i / length), y0 + round((y1 - y0) * i / length)
            cells[y // 4][x // 2] |= _DOTS[y % 4][x % 2]
    lines = []
    for index, row in enumerate(cells):
        label = terminal.number(4 * (low if index else high)) if index in (0, rows - 1) else ""
        edge = "|" if not fancy else "┤" if label else "│"
        dots = "".join(" " if not bits else chr(_BRAILLE + bits) if fancy else "*" for bits in row)
        lines.append(
            f"{label:>{_LABEL_WIDTH}} {edge}{terminal.paint(Styled(dots.rstrip(), 'cyan'))}"
        )
    margin, left, right = " " * (_LABEL_WIDTH + 1), f"{first:,}", f" {last:,}"
    lines.append(f"{margin}{'└' if fancy else '+'}{''.join(axis)}")
    return [*lines, terminal.paint(Styled(f"{margin} {left}{right:>{columns - len(left)}}", "dim"))]
