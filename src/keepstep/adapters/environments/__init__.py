"""Saves an RL environment as its attributes, with those of its wrappers and helper objects.

A model's arrays keep their shapes for a whole run, but an environment builds new arrays, lists and
objects as it goes. So its state is one tree of plain data, which is loaded whole. The same tree can
be sent to the worker processes of a vector environment.

| Module | Job |
|---|---|
| `reading` | Turning live objects into a tree |
| `loading` | Giving live objects the values of a tree |
| `global_values` | The values that an environment shares with a module or a class |
| `settings` | The paths and tokens that a trainer leaves out of its environments |
| `workers` | Reaching the environments in other processes |
"""

from typing import Any

from keepstep.adapters.environments.loading import Loader
from keepstep.adapters.environments.reading import Reader, Tree
from keepstep.graph.adapter import IncompatibleKeys, SavesInnerObjects
from keepstep.manifest import ranks
from keepstep.manifest.patterns import Patterns


class EnvironmentAdapter(SavesInnerObjects):
    """Handles an environment, a vector environment or a space.

    Args:
        exclude: What the user has left out.
        path: The environment's own path, as `exclude` spells it.
    """

    def __init__(self, exclude: Patterns | None = None, path: str = "") -> None:
        self._exclude, self._path = exclude or Patterns(), path

    def reader(self, obj: Any) -> Reader:
        """Return a new reader, which decides what belongs to the object's state."""
        return Reader(self._exclude)

    def get_state(self, obj: object) -> Tree:
        return self.reader(obj).read(obj, self._path)

    def set_state(self, obj: object, state: dict[str, Any]) -> IncompatibleKeys:
        return IncompatibleKeys(Loader(self.reader(obj)).load(obj, state, self._path), [])

    def inner_ids(self, state: Tree) -> set[int]:
        return state.ids

    def scope(self, obj: object) -> str:
        return ranks.STREAM
