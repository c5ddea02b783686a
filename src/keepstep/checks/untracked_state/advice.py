"""Writing the code with which the user can track unsaved attributes."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence

from keepstep.checks.untracked_state.expressions import quoted

_SUBSCRIPT = re.compile(r'(?<=\[)(\d+|"[^"]*")(?=\])')


def tracking_code(attributes: Iterable[tuple[str, str]]) -> str:
    """One expression that tracks all the attributes, given as pairs of an owner and a name.

    Owners that differ only in their subscripts, as the layers of a model do, share a comprehension.
    """
    names: dict[str, dict[str, None]] = {}
    for owner, name in attributes:
        names.setdefault(owner, {})[name] = None
    alike: dict[tuple[str, ...], list[list[str]]] = {}
    for owner, own in names.items():
        pieces = _SUBSCRIPT.split(f"keepstep.Attributes({', '.join([owner, *map(quoted, own)])})")
        alike.setdefault(tuple(pieces[::2]), []).append(pieces[1::2])
    parts = [_call_for_each(texts, subscripts) for texts, subscripts in alike.items()]
    if len(parts) == 1:
        return parts[0]
    return f"[{', '.join('*' * part.startswith('[') + part for part in parts)}]"


def _call_for_each(texts: Sequence[str], rows: list[list[str]]) -> str:
    """A call for each row of subscripts. `texts` has the code before, between and after them."""
    columns = [list(dict.fromkeys(column)) for column in zip(*rows, strict=True)]
    varying = [index for index, column in enumerate(columns) if len(column) > 1]
    variables = {at: "ijk"[n] if n < 3 else f"i{n}" for n, at in enumerate(varying)}
    subscripts = [variables.get(index, column[0]) for index, column in enumerate(columns)]
    call = "".join(itertools.chain(*itertools.zip_longest(texts, subscripts, fillvalue="")))
    if not varying:
        return call
    if math.prod(map(len, columns)) == len(rows):
        loops = " ".join(f"for {name} in {_values(columns[at])}" for at, name in variables.items())
        return f"[{call} {loops}]"
    listed = ", ".join(f"({', '.join(row[at] for at in varying)})" for row in rows)
    return f"[{call} for {', '.join(variables.values())} in [{listed}]]"


def _values(subscripts: list[str]) -> str:
    if not all(map(str.isdigit, subscripts)):
        return f"[{', '.join(subscripts)}]"
    numbers = sorted(map(int, subscripts))
    if numbers != list(range(numbers[0], numbers[-1] + 1)):
        return str(numbers)
    return f"range({numbers[0]}, {numbers[-1] + 1})" if numbers[0] else f"range({len(numbers)})"
