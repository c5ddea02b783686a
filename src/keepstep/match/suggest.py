"""Guessing the `rename` that would mend a mismatch. It is only ever shown, never applied."""

import difflib
from collections import Counter, defaultdict
from typing import NamedTuple

from keepstep.manifest import paths
from keepstep.match.layout import Layout, Specs
from keepstep.runtime.errors import listed, printable

_MOST_RULES = 8
_MOST_CANDIDATES = 12


class Suggestion(NamedTuple):
    """Lines of advice. `shifted` says that layers with equal names seem not to be the same."""

    lines: list[str]
    shifted: bool = False


def remedies(missing: Specs, saved: Specs, layout: Layout | None = None) -> Suggestion:
    """Advice for live paths that were not saved, given the saved paths that nothing claimed."""
    prefixes, fixed = _prefix_rules(missing, saved)
    if layout is None or layout.keeps_order(prefixes):
        return Suggestion(_advice(missing, saved, prefixes, fixed))
    if in_order := layout.in_order(prefixes):
        fixed = sum(any(paths.is_under(path, live) for live in in_order) for path in missing)
        line = f"rename={in_order!r} would match {_share(fixed, missing)}, and keep their order."
    else:
        line = "The layers seem to have moved. Pass rename= with the saved path of each."
    return Suggestion([line], shifted=True)


def has_rename(missing: Specs, saved: Specs) -> bool:
    """Whether some `rename` would give all of these live paths a saved value."""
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
    """Choose, greedily, the swaps of prefix that pair the most values of one shape and dtype."""
    by_tail: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path, what in saved.items():
        for tail in _tails(path):
            by_tail[tail, what].append(path)
    left, free = dict(missing), dict(saved)
    rules: dict[str, str] = {}
    for path in list(missing)[:200]:
        if path not in left or len(rules) == _MOST_RULES:
            continue
        candidates = _candidates(path, left[path], by_tail, free)
        scored = [(_pairs(live, old, left, free), live, old) for live, old in candidates]
        if scored:
            pairs, live, old = max(scored, key=lambda s: (len(s[0]), _likeness(s[1], s[2])))
            rules[live] = old
            for live_path, saved_path in pairs:
                del left[live_path], free[saved_path]
    return rules, len(missing) - len(left)


def _tails(path: str) -> list[str]:
    """A path's endings in whole segments, from the longest to the empty one."""
    return [path, *(path[i + 1 :] for i, c in enumerate(path) if c == "/"), ""]


def _candidates(
    path: str, what: str, by_tail: dict[tuple[str, str], list[str]], free: Specs
) -> list[tuple[str, str]]:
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
    moved = [
        (path, paths.join(old, path[len(live) :].lstrip("/")).rstrip("/"))
        for path in left
        if paths.is_under(path, live)
    ]
    return [(path, other) for path, other in moved if free.get(other) == left[path]]


def _likeness(first: str, second: str) -> float:
    return difflib.SequenceMatcher(None, first[-200:], second[-200:]).ratio()


def _swap_rule(missing: Specs, saved: Specs, prefixes: dict[str, str]) -> tuple[str, int]:
    """Try the first prefix rule's last segment as a change that repeats in every block."""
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


def whereabouts(rest: list[str]) -> str:
    """Say under which prefixes many paths lie."""
    for depth in (3, 2, 1):
        counts = Counter("/".join(path.split("/")[:-1][:depth]) for path in rest)
        if len(counts) <= 6:
            break
    return "under " + listed([f"{p or 'the root'} ({n:,})" for p, n in counts.most_common()], 6)
