"""`Reader`: inspecting a checkpoint without any live objects."""

from typing import Any, Self

import numpy as np

from keepstep import tf_spellings
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.graph.columns.stored import StoredColumns, sequences
from keepstep.manifest import dtypes
from keepstep.manifest.saved import METADATA
from keepstep.manifest.schema import ArrayRef, NodeRef
from keepstep.match.build import Builder
from keepstep.match.plan import Plan, make_checked
from keepstep.match.rules import Rules
from keepstep.options import CheckpointOptions
from keepstep.restoring import opening
from keepstep.runtime.errors import CorruptError, NotFoundError, UnsupportedError, listed, printable
from keepstep.runtime.warnings import warn
from keepstep.storage.locate import Location


class Reader:
    """An open checkpoint, from `load_checkpoint`. Arrays are read and verified on request.

    A reader keeps working if the checkpoint is pruned or replaced. Use it in a `with` block, or
    call `close`, to release its files promptly.

    Examples:
        >>> path = keepstep.save("runs/final", {"bias": np.ones(2)}, metadata={"seed": 3})
        >>> with keepstep.load_checkpoint(path) as reader:
        ...     reader.verify()
        ...     print(reader.format, reader.metadata, reader.get_variable_to_shape_map())
        ...     print(reader.get_tensor("bias"))
        keepstep {'seed': 3} {'bias': [2]}
        [1. 1.]
    """

    def __init__(self, stored: OpenCheckpoint, options: CheckpointOptions | None = None) -> None:
        self._stored, self._graph = stored, stored.graph
        self._options = options
        self._arrays = {info.key: index for index, info in enumerate(stored.graph.arrays)}

    @property
    def path(self) -> str:
        """The checkpoint's folder, file or prefix."""
        return self._stored.path

    @property
    def format(self) -> str:
        """The format's name, such as `"keepstep"`, `"safetensors"`, `"dcp"` or `"orbax"`."""
        return self._stored.format

    @property
    def has_checksums(self) -> bool:
        """Whether the files have checksums. Without them, damage to values is undetectable."""
        return self._stored.checksummed

    @property
    def step(self) -> int | None:
        """The step, if a manager saved the checkpoint."""
        return self._stored.head.step

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics that were passed to the manager's `save`."""
        return {name: float(value) for name, value in self._stored.head.metrics.items()}

    @property
    def finite(self) -> bool | None:
        """Whether the save found no sign of divergence, or `None` if that was not recorded."""
        return self._stored.head.finite

    @property
    def save_counter(self) -> int:
        """The `save_counter` of the `Checkpoint` that wrote the checkpoint."""
        return self._stored.head.save_counter

    @property
    def metadata(self) -> dict[Any, Any]:
        """The values that were passed as `metadata=`."""
        builder = Builder(self._graph, Plan(), "numpy")
        found = make_checked(builder.build(METADATA, None, "metadata"))
        if builder.plan.new_arrays or not isinstance(found, dict | None):
            raise CorruptError(f"The metadata of {self.path} is not a dict of plain values.")
        return found or {}

    def keys(self) -> list[str]:
        """The path of each array. An array with several paths is listed under the first.

        A TensorFlow, safetensors or NumPy checkpoint has the keys that it was written with.
        """
        return [*self._arrays, *self._stored.ragged]

    def get_tensor(self, key: str) -> Any:
        """Read one array, by any of its paths. A number or a string is returned as a 0-d array.

        TensorFlow's strings are returned as TensorFlow returns them: `bytes`, or an array of those.

        Raises:
            NotFoundError: There is nothing at the key, or there is a container.
            CorruptError: The array is damaged.
        """
        if ragged := self._stored.ragged.get(key):
            return ragged.read()[()]
        if key in self._arrays:
            return self._stored.read_array(self._arrays[key])
        self._stored.complete()
        entry = self._stored.graph.at(self._stored.find(key))
        if isinstance(entry, ArrayRef):
            return self._stored.read_array(entry.index)
        if isinstance(entry, NodeRef):
            raise NotFoundError(
                f"{key} is not an array. Read it with keepstep.load(path, select=...)."
            )
        return np.array(Builder(self._graph, Plan(), "numpy").value(entry))

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        """The shape of each array, by its key."""
        shapes = {key: list(self._graph.arrays[i].shape) for key, i in self._arrays.items()}
        return shapes | {key: list(ragged.shape) for key, ragged in self._stored.ragged.items()}

    def get_variable_to_dtype_map(self) -> dict[str, np.dtype[Any] | str]:
        """The dtype of each array, by its key. A dtype that NumPy lacks is returned as its name."""
        found = {key: _dtype(self._graph.arrays[i].dtype) for key, i in self._arrays.items()}
        return found | dict.fromkeys(self._stored.ragged, np.dtype(object))

    def verify(self) -> None:
        """Verify every byte of every file, and raise `CorruptError` at the first damage.

        Without `has_checksums`, only the layout can be verified, and a warning says so. Another
        warning names any files in a trainer's folder that cannot be verified.
        """
        check_all(self._stored, self._options)
        if not self.has_checksums:
            warn(
                "not-verified",
                f"{self.path} has no checksums. Its layout is valid, but its values may not be.",
            )
        if self._stored.other_parts and (names := self._stored.unchecked):
            warn("not-verified", f"These files of {self.path} cannot be checked: {listed(names)}.")

    def close(self) -> None:
        """Close the files."""
        self._stored.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        size = self._stored.head.data_size
        return f"<Reader of {printable(self.path)}: {len(self.keys()):,} arrays, {size:,} bytes>"


def check_all(stored: OpenCheckpoint, options: CheckpointOptions | None) -> None:
    """Verify every byte of a checkpoint that can be verified, or raise `CorruptError`."""
    opening.fetch_for(stored, Rules(), options).check(list(range(len(stored.graph.arrays))))
    for ragged in stored.ragged.values():
        ragged.read()
    stored.complete()
    for path, node in sequences(stored.graph).items():
        StoredColumns(stored.graph, node, path, stored)  # It validates what it reads.
    stored.check_rest()


def _dtype(name: str) -> np.dtype[Any] | str:
    try:
        return dtypes.to_numpy(name)
    except UnsupportedError:
        return name


@tf_spellings.keywords(ckpt_dir_or_file="path")
def load_checkpoint(path: Location, *, options: CheckpointOptions | None = None) -> Reader:
    """Open a checkpoint, or a run folder's latest checkpoint. Only the manifest or index is read.

    Args:
        path: A checkpoint of any format that keepstep reads, or a run folder.
        options: Rarely needed settings, such as `storage`.

    Raises:
        NotFoundError: There is no checkpoint at the path.
        CorruptError: Its manifest or index is damaged.

    Examples:
        >>> manager = keepstep.CheckpointManager(keepstep.Checkpoint(bias=np.ones(2)), "runs/a")
        >>> paths = [manager.save(step) for step in (10, 20)]
        >>> with keepstep.load_checkpoint("runs/a") as reader:
        ...     print(reader.step, reader.keys())
        20 ['bias']
    """
    stored = opening.open_listing(path, options)
    stored.hold_files()
    return Reader(stored, options)
