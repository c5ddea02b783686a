"""Draw the README's chart from the tables of the manual: `python -m benchmarks.chart`."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
# The heading above a table, its column, and the panel's title.
PANELS = (
    ("Large", "durable save", "Durable save, 1.39 GiB"),
    ("Large", "warm restore", "Restore, 1.39 GiB"),
    ("Many", "durable save", "Durable save, 10,000 tensors"),
)
_NAMES, _PANEL, _BAR, _ROW, _TOP = 205, 225, 165, 24, 34


def column(page, heading, name):
    """The seconds by library, in the first table under a heading."""
    table = re.search(rf"^## {heading}.*?^(\|.*?)\n\n", page, re.DOTALL | re.MULTILINE)[1]
    header, _, *rows = ([c.strip(" *`") for c in line.split("|")] for line in table.splitlines())
    cells = {row[1]: row[header.index(name)] for row in rows if row[1] != "limit"}
    return {who: float(cell) for who, cell in cells.items() if cell != "-"}


def draw():
    page, parts = (DOCS / "performance.md").read_text(), []
    names = list(column(page, *PANELS[0][:2]))
    for row, who in enumerate(names):
        y = _TOP + row * _ROW + 13
        parts.append(f'<text x="{_NAMES - 10}" y="{y}" text-anchor="end">{who}</text>')
    for index, (heading, name, title) in enumerate(PANELS):
        x, times = _NAMES + index * _PANEL, column(page, heading, name)
        parts.append(f'<text x="{x}" y="20" font-weight="bold">{title}</text>')
        for row, who in enumerate(names):
            y, width = _TOP + row * _ROW, round(_BAR * times[who] / max(times.values()), 1)
            colour = "#0969da" if who == "keepstep" else "#afb8c1"
            parts.append(f'<rect x="{x}" y="{y}" width="{width}" height="17" fill="{colour}"/>')
            parts.append(f'<text x="{x + width + 5:.1f}" y="{y + 13}">{times[who]:.2f} s</text>')
    size = f'width="{_NAMES + len(PANELS) * _PANEL}" height="{_TOP + len(names) * _ROW + 6}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" '
    lines = [f'{opening}font-size="13">', f'<rect {size} fill="white"/>', *parts, "</svg>\n"]
    return "\n".join(lines)


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw())
