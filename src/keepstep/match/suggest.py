"""Suggests a `rename=` that would fix a mismatch. A suggestion is only shown, never applied.

Layers of the same shape fit each other's weights, so a wrong suggestion would raise no error. A
suggestion must therefore keep the order of the layers, which `LayerOrder` checks.
"""

import difflib
import re
from collections import Counter, defaultdict
from typing import NamedTuple

from keepstep.manifest import paths
from keepstep.runtime.errors import listed, printable

# For each array's path, its dtype and shape as text, such as `float32[3, 4]`.
Specs = dict[str, str]

_MOST_RULES = 8
_MOST_CANDIDATES = 12


class Suggestion(NamedTuple):
    """Lines of advice. `shifted` means that layers with equal names seem to be different layers."""

    lines: list[str]
    shifted: bool = False


def remedies(missing: Specs, saved: Specs, layer_order: "LayerOrder | None" = None) -> Suggestion:
    """Suggest how to map live paths that were not saved to the saved paths that are unclaimed."""
    prefixes, fixed = _prefix_rules(missing, saved)
    if layer_order is not None:
        prefixes = _narrowed(prefixes, missing, saved, layer_order)
    if layer_order is None or layer_order.keeps_order(prefixes):
        return Suggestion(_advice(missing, saved, prefixes, fixed))
    if in_order := layer_order.in_order(prefixes):
        fixed = sum(any(paths.is_under(path, live) for live in in_order) for path in missing)
        line = f"rename={in_order!r} would match {_share(fixed, missing)}, and keep their order."
    else:
        line = "The layers seem to have moved. Pass rename= with the saved path of each."
    return Suggestion([line], shifted=True)


def has_rename(missing: Specs, saved: Specs) -> bool:
    """Whether some `rename=` would give all of these live paths a saved value."""
    return _prefix_rules(missing, saved)[1] == len(missing)


def _advice(missing: Specs, saved: Specs, prefixes: dict[str, str], fixed: int) -> list[str]:
    swap, swapped = _swap_rule(missing, saved, prefixes)
    if swapped > fixed or (swapped == fixed and len(prefixes) > 2):
        return [f"{swap} would match {_share(swapped, missing)}."]
    if prefixes:
        return [f"rename={prefixes!r} would match {_share(fixed, missing)}."]
    pool = list(saved)[:2000]
    near = {p: difflib.get_close_matches(p, pool, n=1) for p in list(missing)[:3] if len(p) < 200}
    return [
        printable(f"The nearest saved name to {path} is {found[0]}: {saved[found[0]]}.")
        for path, found in near.items()
        if found
    ]


def _share(count: int, missing: Specs) -> str:
    return "them all" if count == len(missing) else f"{count:,} of the {len(missing):,}"


def _prefix_rules(missing: Specs, saved: Specs) -> tuple[dict[str, str], int]:
    """Greedily choose the prefix renames that pair the most values of equal dtype and shape.

    Returns the renames, and how many of the missing values they pair.
    """
    by_tail: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path, what in saved.items():
        for tail in _tails(path):
            by_tail[tail, what].append(path)
    left, free = dict(missing), dict(saved)
    rules: dict[str, str] = {}
    for path in list(missing)[:200]:
        if path not in left or len(rules) == _MOST_RULES:
            continue
        candidates = [c for c in _candidates(path, left[path], by_tail, free) if c[0] != c[1]]
        scored = [(_pairs(live, old, left, free), live, old) for live, old in candidates]
        if scored:
            pairs, live, old = max(scored, key=lambda s: (len(s[0]), _likeness(s[1], s[2])))
            rules[live] = old
            for live_path, saved_path in pairs:
                del left[live_path], free[saved_path]
    return rules, len(missing) - len(left)


def _narrowed(
    rules: dict[str, str], missing: Specs, saved: Specs, layer_order: "LayerOrder"
) -> dict[str, str]:
    """Replace each rule that would also move values that fit now by rules for single values."""
    found: dict[str, str] = {}
    for live, old in rules.items():
        if layer_order.would_lose_values(live, old, missing):
            found.update(_pairs(live, old, missing, saved))
        else:
            found[live] = old
    return found


def _tails(path: str) -> list[str]:
    """Return a path's suffixes of whole segments, from the path itself to the empty string."""
    return [path, *(path[i + 1 :] for i, c in enumerate(path) if c == "/"), ""]


def _candidates(
    path: str, what: str, by_tail: dict[tuple[str, str], list[str]], free: Specs
) -> list[tuple[str, str]]:
    """Return (live prefix, saved prefix) renames that could give `path` an unused saved value."""
    for tail in _tails(path):
        found = [other for other in by_tail.get((tail, what), ()) if other in free]
        if not tail:  # With no name in common, only a sibling or a like name is worth a guess.
            parent = path.rpartition("/")[0]
            found = [
                o
                for o in found[:2000]
                if o.rpartition("/")[0] == parent or _likeness(o, path) > 0.8
            ]
        if found:
            heads = [p.removesuffix(tail).rstrip("/") for p in (path, *found[:_MOST_CANDIDATES])]
            return [(heads[0], head) for head in heads[1:]]
    return []


def _pairs(live: str, old: str, left: Specs, free: Specs) -> list[tuple[str, str]]:
    """Return the (live path, saved path) pairs that renaming the prefix `live` to `old` matches."""
    moved = [
        (path, paths.join(old, path[len(live) :].lstrip("/")).rstrip("/"))
        for path in left
        if paths.is_under(path, live)
    ]
    return [(path, other) for path, other in moved if free.get(other) == left[path]]


def _likeness(first: str, second: str) -> float:
    return difflib.SequenceMatcher(None, first[-200:], second[-200:]).ratio()


def _swap_rule(missing: Specs, saved: Specs, prefixes: dict[str, str]) -> tuple[str, int]:
    """Generalize the first prefix rename to a change of one segment, wherever it occurs.

    Return the source text of that `rename=` function, and how many values it pairs.
    """
    live, old = (p.rpartition("/")[2] for p in next(iter(prefixes.items()), ("", "")))
    if not live or not old:
        return "", -1
    before, after = f"/{live}/", f"/{old}/"
    count = sum(
        saved.get(f"/{path}/".replace(before, after)[1:-1]) == what
        for path, what in missing.items()
    )
    rule = f"rename=lambda path: f'/{{path}}/'.replace({before!r}, {after!r}).strip('/')"
    return rule, count


def summarize_prefixes(rest: list[str]) -> str:
    """Summarize many paths by their most common prefixes."""
    for depth in (3, 2, 1):
        counts = Counter("/".join(path.split("/")[:-1][:depth]) for path in rest)
        if len(counts) <= 6:
            break
    return "under " + listed([f"{p or 'the root'} ({n:,})" for p, n in counts.most_common()], 6)


class _Side:
    """The arrays of either the live objects or the checkpoint, in their order."""

    def __init__(self, specs: Specs) -> None:
        self._places = {path: place for place, path in enumerate(specs)}
        self.specs = specs
        self._under: dict[str, list[str]] = {}
        for path in specs:
            above = path
            while above:
                self._under.setdefault(above, []).append(path)
                above = above.rpartition("/")[0]

    def __contains__(self, layer: str) -> bool:
        return layer in self._under

    def contents(self, layer: str) -> Specs:
        return {path[len(layer) :]: self.specs[path] for path in self._under[layer]}

    def siblings(self, layer: str) -> list[str]:
        parent = layer.rpartition("/")[0]
        return [other for other in self._under if other.rpartition("/")[0] == parent]

    def series(self, layer: str) -> list[str]:
        """Return the layer and its siblings whose names differ only by a number, sorted by it."""
        return sorted(
            (s for s in self.siblings(layer) if _differ_by_number(s, layer)), key=_numbers
        )

    def precedes(self, first: str, second: str) -> bool:
        if _differ_by_number(first, second):  # Some formats sort their names as text.
            return _numbers(first) < _numbers(second)
        return self._places[self._under[first][0]] < self._places[self._under[second][0]]


class LayerOrder:
    """Checks that a suggested rename keeps the layers in their saved order.

    In the methods, `rules` maps live layer paths to saved ones.
    """

    def __init__(self, live: Specs, saved: Specs) -> None:
        self._live, self._saved = _Side(live), _Side(saved)

    def would_lose_values(self, live: str, old: str, missing: Specs) -> bool:
        """Whether renaming the prefix `live` to `old` leaves a value that fits now without one."""
        fitting = {
            path: what
            for path, what in self._live.specs.items()
            if paths.is_under(path, live)
            and path not in missing
            and self._saved.specs.get(path) == what
        }
        return len(_pairs(live, old, fitting, self._saved.specs)) < len(fitting)

    def keeps_order(self, rules: dict[str, str]) -> bool:
        """Whether the rules keep the order of all layers that could be mistaken for each other."""
        rules = self._of_layers(rules)
        for live, saved in rules.items():
            unmoved = {name: name for name in self._live.siblings(live) if name in self._saved}
            for other, other_saved in (unmoved | rules).items():
                same_shapes = self._live.contents(live) == self._live.contents(other)
                rival = same_shapes or _differ_by_number(live, other)
                before = self._live.precedes(live, other), self._saved.precedes(saved, other_saved)
                by_name = _is_unique_abbreviation(
                    live, saved, other_saved
                ) and not _differ_by_number(live, other)
                if rival and before[0] != before[1] and not by_name:
                    return False
        return True

    def in_order(self, rules: dict[str, str]) -> dict[str, str]:
        """Return rules that pair numbered layers in their order, or no rules if shapes differ."""
        found: dict[str, str] = {}
        for live, saved in self._of_layers(rules).items():
            ours, theirs = self._live.series(live), self._saved.series(saved)
            if list(map(self._live.contents, ours)) != list(map(self._saved.contents, theirs)):
                return {}
            found |= {a: b for a, b in zip(ours, theirs, strict=True) if a != b}
        return found if self.keeps_order(found) else {}

    def _of_layers(self, rules: dict[str, str]) -> dict[str, str]:
        return {a: b for a, b in rules.items() if a in self._live and b in self._saved}


def _differ_by_number(first: str, second: str) -> bool:
    return re.sub(r"\d+", "0", first) == re.sub(r"\d+", "0", second)


def _is_unique_abbreviation(live: str, saved: str, other_saved: str) -> bool:
    """Whether the live name resembles `saved` but not `other_saved`, as `enc` does `encoder`.

    Two names resemble each other if one contains the other. The order of the layers then does not
    matter, since they can be declared in any order, and JAX sorts them by name.
    """
    name, *others = (path.rpartition("/")[2] for path in (live, saved, other_saved))
    fits = [name in other or other in name for other in others]
    return fits == [True, False] and not name.isdigit()


def _numbers(path: str) -> list[tuple[int, str]]:
    return [(len(digits), digits) for digits in re.findall(r"\d+", path)]
