"""The order of the layers, live and saved, which a suggested `rename` has to keep.

Layers of one shape fit each other's weights, so a wrong suggestion would raise no error.
"""

import re

# Arrays by their paths, each in a few characters, such as `float32[3, 4]`.
Specs = dict[str, str]


class _Side:
    """The arrays of the live objects, or of the checkpoint, in their order."""

    def __init__(self, specs: Specs) -> None:
        self._places = {path: place for place, path in enumerate(specs)}
        self._specs = specs
        self._under: dict[str, list[str]] = {}
        for path in specs:
            above = path
            while above:
                self._under.setdefault(above, []).append(path)
                above = above.rpartition("/")[0]

    def __contains__(self, layer: str) -> bool:
        return layer in self._under

    def contents(self, layer: str) -> Specs:
        return {path[len(layer) :]: self._specs[path] for path in self._under[layer]}

    def siblings(self, layer: str) -> list[str]:
        parent = layer.rpartition("/")[0]
        return [other for other in self._under if other.rpartition("/")[0] == parent]

    def series(self, layer: str) -> list[str]:
        """The layer and those whose names differ from its own by a number, in their order."""
        return sorted((s for s in self.siblings(layer) if _alike(s, layer)), key=_numbers)

    def precedes(self, first: str, second: str) -> bool:
        if _alike(first, second):  # Some formats sort their names as text.
            return _numbers(first) < _numbers(second)
        return self._places[self._under[first][0]] < self._places[self._under[second][0]]


class Layout:
    """Both sides. A set of rules sends the paths of live layers to those of saved ones."""

    def __init__(self, live: Specs, saved: Specs) -> None:
        self._live, self._saved = _Side(live), _Side(saved)

    def keeps_order(self, rules: dict[str, str]) -> bool:
        """Whether no rule puts a layer on the other side of one that could be mistaken for it."""
        rules = self._of_layers(rules)
        for live, saved in rules.items():
            unmoved = {name: name for name in self._live.siblings(live) if name in self._saved}
            for other, other_saved in (unmoved | rules).items():
                same_shapes = self._live.contents(live) == self._live.contents(other)
                rival = same_shapes or _alike(live, other)
                before = self._live.precedes(live, other), self._saved.precedes(saved, other_saved)
                by_name = _names_tell(live, saved, other_saved) and not _alike(live, other)
                if rival and before[0] != before[1] and not by_name:
                    return False
        return True

    def in_order(self, rules: dict[str, str]) -> dict[str, str]:
        """Rules that pair the same numbered layers in their order, or none if those do not fit."""
        found: dict[str, str] = {}
        for live, saved in self._of_layers(rules).items():
            ours, theirs = self._live.series(live), self._saved.series(saved)
            if list(map(self._live.contents, ours)) != list(map(self._saved.contents, theirs)):
                return {}
            found |= {a: b for a, b in zip(ours, theirs, strict=True) if a != b}
        return found if self.keeps_order(found) else {}

    def _of_layers(self, rules: dict[str, str]) -> dict[str, str]:
        return {a: b for a, b in rules.items() if a in self._live and b in self._saved}


def _alike(first: str, second: str) -> bool:
    return re.sub(r"\d+", "0", first) == re.sub(r"\d+", "0", second)


def _names_tell(live: str, saved: str, other_saved: str) -> bool:
    """Whether a name was only shortened or lengthened, as `encoder` to `enc`, and fits no other.

    Order then says nothing, since layers can be declared in any, and JAX sorts them by name.
    """
    name, *others = (path.rpartition("/")[2] for path in (live, saved, other_saved))
    fits = [name in other or other in name for other in others]
    return fits == [True, False] and not name.isdigit()


def _numbers(path: str) -> list[tuple[int, str]]:
    return [(len(digits), digits) for digits in re.findall(r"\d+", path)]
