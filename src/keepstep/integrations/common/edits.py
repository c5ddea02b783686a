"""Edited settings, such as a learning rate, for a trainer that restores its optimizers by itself.

The paths are those that a `Trainer` has, such as `optimizer/param_groups/0/lr` and
`scheduler/base_lrs`. Further objects are `optimizer_1`, `scheduler_1` and so on.
"""

import warnings
from collections.abc import Sequence
from typing import Any

from keepstep.checks.base import OverwrittenEdit
from keepstep.checks.overwritten_edits import warn_of_edits
from keepstep.graph import settings
from keepstep.manifest.patterns import PathPatterns, Patterns
from keepstep.runtime.errors import listed


class Edits:
    """The settings that a script's PyTorch optimizers and schedulers have before any restore.

    Attributes:
        initial: The settings that the run began with, by path. A checkpoint must store them.

    Raises:
        ValueError: `keep_live` covers no setting, or covers more than settings.
    """

    def __init__(
        self, optimizers: Sequence[Any], schedulers: Sequence[Any], keep_live: PathPatterns = ()
    ) -> None:
        self._optimizers = _numbered("optimizer", optimizers)
        self._schedulers = _numbered("scheduler", schedulers)
        self._kept = Patterns(keep_live, "keep_live")
        self.initial = self._read()
        self._fresh = self._states() if self._kept else {}
        is_too_wide = any(self._kept.covering(f"{name}/state") for name in self._optimizers)
        if self._kept and (is_too_wide or not any(map(self._kept.covering, self.initial))):
            raise ValueError(
                f"keep_live= takes only settings of optimizers and schedulers here, and not "
                f"{self._kept.texts!r}. Those are {listed(list(self.initial), 20)}."
            )

    def apply(self, began_with: dict[str, str], source: str, keyword_of: str) -> bool:
        """After a restore, keep the settings in `keep_live`, and warn of other edits.

        Args:
            began_with: The saved run's `initial`.
            source: The checkpoint's path.
            keyword_of: What takes `keep_live=` and `harmless=`, for the warning.

        Returns:
            Whether a kept setting differs from the saved one.
        """
        restored = self._read()
        if self._kept:
            self._keep()
        now = self._read()
        edits = [
            OverwrittenEdit(path, text, now[path], now[path] == began_with[path])
            for path, text in self.initial.items()
            if text not in (began_with.get(path, text), now.get(path, text))
            and not self._kept.covering(path)
        ]
        warn_of_edits(edits, source, keyword_of)
        self.initial |= {edit.path: began_with[edit.path] for edit in edits}
        return now != restored

    def _keep(self) -> None:
        """Run the script's schedule up to the restored step, and take the kept values from it."""
        restored = self._states()
        self._load(self._fresh)
        later = {
            n: o.param_groups[len(self._fresh[n]["param_groups"]) :]
            for n, o in self._optimizers.items()
        }
        for name, optimizer in self._optimizers.items():  # The schedule knows no later groups.
            del optimizer.param_groups[len(self._fresh[name]["param_groups"]) :]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch warns that the optimizer has not stepped.
            for name, scheduler in self._schedulers.items():
                if not self._kept.covering(f"{name}/last_epoch"):
                    for _ in range(_steps(restored[name]) - _steps(self._fresh[name])):
                        scheduler.step()
        for name, optimizer in self._optimizers.items():
            optimizer.param_groups.extend(later[name])
        edited = self._states()
        self._load({name: self._merged(name, restored[name], edited[name]) for name in restored})

    def _merged(self, path: str, restored: Any, edited: Any) -> Any:
        if self._kept.covering(path):
            return edited
        if isinstance(restored, dict) and isinstance(edited, dict):
            return {
                key: self._merged(f"{path}/{key}", value, edited.get(key, value))
                for key, value in restored.items()
            }
        if isinstance(restored, list) and isinstance(edited, list) and len(restored) == len(edited):
            return [self._merged(f"{path}/{n}", old, edited[n]) for n, old in enumerate(restored)]
        return restored

    def _read(self) -> dict[str, str]:
        return settings.read(self._optimizers | self._schedulers).of_training

    def _states(self) -> dict[str, Any]:
        groups = {
            name: {"param_groups": [_without_weights(group) for group in optimizer.param_groups]}
            for name, optimizer in self._optimizers.items()
        }
        return {name: _copied(state) for name, state in groups.items()} | {
            name: _copied(scheduler.state_dict()) for name, scheduler in self._schedulers.items()
        }

    def _load(self, states: dict[str, Any]) -> None:
        for name, scheduler in self._schedulers.items():
            scheduler.load_state_dict(_copied(states[name]))
        for name, optimizer in self._optimizers.items():
            saved = _copied(states[name]["param_groups"])
            for group, values in zip(optimizer.param_groups, saved, strict=False):
                group.update(values)


def _numbered(kind: str, objects: Sequence[Any]) -> dict[str, Any]:
    return {f"{kind}_{number}" if number else kind: obj for number, obj in enumerate(objects)}


def _without_weights(group: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name != "params"}


def _copied(tree: Any) -> Any:
    """Copy the lists, dicts and tensors in a state. It may also hold functions, which stay."""
    if type(tree) is dict:
        return {key: _copied(value) for key, value in tree.items()}
    if type(tree) is list:
        return [_copied(value) for value in tree]
    return tree.clone() if hasattr(tree, "clone") else tree


def _steps(state: dict[str, Any]) -> int:
    """Return how many steps a scheduler has taken, or 0 if it follows a metric and no schedule."""
    if "num_bad_epochs" in state:
        return 0
    inner = state.get("_schedulers")  # A `ChainedScheduler` does not count by itself.
    return int(state.get("last_epoch", _steps(inner[0]) if inner else 0))
