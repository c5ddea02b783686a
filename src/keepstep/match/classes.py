"""Finding a user's class by its stored name. Nothing is ever imported for it."""

from enum import Enum

from keepstep.graph import registry


class Classes:
    """The classes that a restore may make instances of.

    These are the classes of live objects, registered classes, and any enum or named tuple that
    the program has defined, since making one of those runs none of its code.
    """

    def __init__(self) -> None:
        self.met: set[type] = set()
        self.lost: dict[str, None] = {}
        self._found: dict[str, type | None] = {}

    def find(self, name: str) -> type | None:
        """The class, or `None`, in which case its name is added to `lost`."""
        if name not in self._found:
            short = name.rpartition(".")[2]
            candidates = [*registry.subclasses(Enum), *registry.subclasses(tuple), *self.met]
            named = {registry.class_name(c): c for c in candidates if c.__name__ == short}
            self._found[name] = registry.classes.get(name) or named.get(name)
            if self._found[name] is None:
                self.lost[name] = None
        return self._found[name]
