"""Checking that a map-style dataset has the same samples after a resume as at the save.

PyTorch's own datasets are checked by hashes of their indices and tensors, which loads nothing. For
any other dataset, the state has the fingerprint of the epoch's first batch, and the resumed loader
loads that batch once more under the same seeds. A run that is not resumed loads nothing extra.
"""

import json
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from keepstep.data import changes, samplers, seeding
from keepstep.data.position import fingerprint
from keepstep.data.torch.seeded_batches import Task

_MOST_PARTS = 64
_MOST_INDICES = 512
_LARGEST_BATCH = 8192
_WRAPPERS = (data.Subset, data.ConcatDataset, data.TensorDataset)


class _Contents(NamedTuple):
    """What is known about a dataset without loading a sample.

    Attributes:
        indices: A hash of the lengths, and of the indices of the subsets.
        values: A hash of parts of the tensors and arrays.
        is_complete: Whether the dataset consists of nothing else.
    """

    indices: int
    values: int
    is_complete: bool


class DatasetCheck:
    """Compares the dataset of one `DataLoader` with the one that a restored run had."""

    def __init__(self, loader: data.DataLoader[Any]) -> None:
        self._loader = loader
        self._as_built = self._attributes()
        # As JSON text: the epoch, rank, indices and fingerprint of the latest epoch's first batch.
        self._first_batch: str | None = None
        self._saved: dict[str, Any] | None = None  # Set from a restore until the comparison.
        self._at_restore: tuple[_Contents, changes.Attributes] | None = None
        self._before_load: tuple[_Contents, changes.Attributes] | None = None

    def get_state(self) -> dict[str, Any]:
        """Return what a resumed loader compares its dataset with."""
        if self._saved is not None:
            return dict(self._saved)
        now = _contents_of(self._loader)
        return {"indices": now.indices, "values": now.values, "first_batch": self._first_batch}

    def set_state(self, state: dict[str, Any] | None) -> None:
        """Load a result of `get_state`, or `None` if there is nothing to compare with."""
        self._saved = None if state is None else dict(state)
        self._first_batch = None if state is None else state["first_batch"]
        self._at_restore = None if state is None else self._look()

    def before_loading(self) -> None:
        """Look at the dataset just before a pass, if the comparison is still to come."""
        self._before_load = None if self._saved is None else self._look()

    def record_first_batch(self, epoch: int, rank: int, indices: Any, batch: object) -> None:
        """Remember an epoch's first batch, if its indices can be stored."""
        indices = indices if type(indices) is not tuple else None  # It would come back as a list.
        flat = indices if isinstance(indices, list) else [indices]
        self._first_batch = None
        if len(flat) <= _LARGEST_BATCH and all(isinstance(i, int | np.integer) for i in flat):
            self._first_batch = json.dumps([epoch, rank, indices, fingerprint(batch)], default=int)

    def forget_first_batch(self) -> None:
        """Drop the batch of the old data, so that a later resume does not warn of it again."""
        self._first_batch = None

    def compare(
        self,
        seeds: dict[str, int],
        loaded: tuple[Task, object],
        reload: Callable[[Task], Generator[int | None, None, None]] | None,
        *,
        in_new_epoch: bool,
    ) -> str | None:
        """Say how the dataset differs from the saved one, once after each restore.

        Args:
            seeds: The loader's base seeds.
            loaded: The first batch that the pass has loaded, after its task.
            reload: Loads a batch again and again, and yields its fingerprints. It is `None` if
                that would change the later batches.
            in_new_epoch: Whether the saved run had loaded no batch of this epoch.
        """
        saved, restored, before = self._saved, self._at_restore, self._before_load
        self._saved = self._at_restore = self._before_load = None
        if saved is None or restored is None or before is None:
            return None
        if in_new_epoch and restored != before:
            return None  # The script itself has changed the dataset for this epoch.
        # A restore may fill the dataset's tensors before or after it loads the loader's state.
        if saved["indices"] not in (restored[0].indices, before[0].indices):
            return "has another length, or other indices in a Subset,"
        if saved["values"] not in (restored[0].values, before[0].values):
            return "has other values"
        if before[0].is_complete or reload is None or saved["first_batch"] is None:
            return None
        epoch, rank, indices, expected = json.loads(saved["first_batch"])
        task: Task = seeds, (epoch, 0, rank), indices
        if expected is None or (loaded[0][1] == task[1] and fingerprint(loaded[1]) == expected):
            return None
        if before[1] != self._as_built:
            return None  # The restore or the script has changed it, so it varies during the run.
        # A dataset that counts or records its loads has state, which another load would change.
        if changes.counted(before[1], self._attributes()):
            return None
        if in_new_epoch and any(hasattr(part, "set_epoch") for part in _parts_of(self._loader)):
            return None  # Its samples may depend on the epoch.
        # A dataset that has shrunk may refuse the indices, and that must not stop training.
        with suppress(Exception), closing(reload(task)) as fingerprints:
            if changes.always_differs(expected, fingerprints):
                return "gives other samples for the same indices"
        return None

    def _look(self) -> tuple[_Contents, changes.Attributes]:
        return _contents_of(self._loader), self._attributes()

    def _attributes(self) -> changes.Attributes:
        return changes.attributes(self._loader.dataset, self._loader.collate_fn)


def _parts_of(loader: data.DataLoader[Any]) -> list[Any]:
    """Return a loader's dataset, and the first few of the datasets and tensors inside it."""
    parts: list[Any] = []
    queue = deque([loader.dataset])
    while queue and len(parts) < _MOST_PARTS:
        parts.append(part := queue.popleft())
        if isinstance(part, data.Subset):
            queue.append(part.dataset)
        elif isinstance(part, data.ConcatDataset):
            queue += part.datasets[:: len(part.datasets) // _MOST_PARTS + 1]
        elif isinstance(part, data.TensorDataset):
            queue += getattr(part, "tensors", ())
    return parts


def _contents_of(loader: data.DataLoader[Any]) -> _Contents:
    parts = _parts_of(loader)
    indices: list[object] = []
    values: list[int | None] = []
    for part in [*parts, *samplers.samplers_of(loader)]:
        with suppress(Exception):  # A subclass may keep its data in another way.
            if isinstance(part, data.Subset | data.SubsetRandomSampler):
                indices.append(_hash_of(part.indices))
            elif isinstance(part, data.ConcatDataset):
                indices.append(_hash_of(part.cumulative_sizes))
            elif isinstance(part, torch.Tensor | np.ndarray):
                indices.append(len(part))
                values.append(fingerprint(part))
    is_complete = len(parts) < _MOST_PARTS and all(
        type(part) in _WRAPPERS or isinstance(part, torch.Tensor | np.ndarray | range)
        for part in parts
    )
    # An array on an accelerator has no fingerprint.
    combined = 0 if None in values else seeding.mix(values)
    return _Contents(seeding.mix(indices), combined, is_complete)


def _hash_of(indices: Any) -> tuple[int, int | None]:
    """Return the number of some indices, and a hash of evenly spaced ones."""
    if isinstance(indices, torch.Tensor) and indices.device.type != "cpu":
        return len(indices), None
    some = indices[:: len(indices) // _MOST_INDICES + 1]
    return len(indices), fingerprint(np.ascontiguousarray(np.asarray(some), np.int64))
