"""Markdown tables, ready for the docs."""


def _cell(value):
    if isinstance(value, float):
        return f"{value:.3f}" if value < 1 else f"{value:.2f}"
    return "-" if value is None else str(value)


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(_cell, line))} |\n" for line in lines)


def verdicts(title, ratios):
    """A table of ratios, each with its name and with the most that it may be."""
    rows = [
        [name, f"{ratio:.2f}x", f"{most}x", "met" if ratio <= most else "missed"]
        for name, ratio, most in ratios
    ]
    return table([title, "keepstep", "target", ""], rows)
