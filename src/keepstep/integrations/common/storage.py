"""Finding a trainer's checkpoints, and inspecting one without loading its arrays."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TypeVar

from keepstep import job
from keepstep.catalog import lineage, scanning
from keepstep.catalog.listing import number_of
from keepstep.formats.entries import NATIVE, EntryState
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.manifest import paths
from keepstep.manifest.saved import ROOT
from keepstep.manifest.schema import Key, Node, NodeRef
from keepstep.options import CheckpointOptions, alone
from keepstep.restoring.opening import open_listing
from keepstep.storage.locate import Location as Location
from keepstep.storage.locate import locate

T = TypeVar("T")
# What an adapter has recorded about a saved object, such as a Keras model's config.
SavedInfo = Mapping[str, object]


@dataclass(frozen=True)
class Storage:
    """The disks and buckets that hold checkpoints, accessed with the user's `CheckpointOptions`."""

    options: CheckpointOptions | None = None

    @property
    def local(self) -> "Storage":
        """The same storage, for work that this process does without the job's other ranks."""
        return Storage(alone(self.options))

    @property
    def writes_native_format(self) -> bool:
        """Whether saves use keepstep's own format."""
        return self.options is None or self.options.format == NATIVE

    def on_first_rank(self, label: str, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and return its result or raise its error on every rank.

        All ranks must call this with the same `label`, which describes the work in messages.
        """
        return job.decide(self.options, label, work)

    def absolute(self, path: Location, child: str | None = None) -> str:
        """Return the absolute path or URL of `path` or its `child`, without any access token."""
        store, target = locate(path, self.options)
        return target if child is None else store.join(target, child)

    def exists(self, path: str) -> bool:
        """Return whether there is a file or folder at `path`."""
        store, target = locate(path, self.options)
        return store.exists(target)

    def is_checkpoint(self, path: str) -> bool:
        """Return whether `path` is a finished checkpoint, even a damaged one."""
        return scanning.inspect(*locate(path, self.options)).is_checkpoint

    def is_unrelated(self, path: str) -> bool:
        """Return whether `path` holds something that is not recognized as a checkpoint."""
        return scanning.inspect(*locate(path, self.options)).state is EntryState.UNRELATED

    def latest_in(self, folder: str, name: str) -> str | None:
        """Return the latest of the checkpoints `<name>-<step>` in `folder`, if there is one."""
        found = scanning.scan(*locate(folder, self.options), lambda n: lineage.series_of(n) == name)
        latest = found.latest()
        return None if latest is None else latest.path

    def remove_symlink(self, path: str) -> None:
        """Remove `path` if it is a symlink, so that a save there cannot overwrite its target."""
        store, target = locate(path, self.options, is_written=True)
        if store.is_alias(target):
            store.delete(target)

    @contextmanager
    def open(self, path: Location) -> Iterator["SavedTree"]:
        """Open the checkpoint at `path`, or a run folder's latest, without reading its arrays."""
        with closing(open_listing(path, self.options)) as stored:
            yield SavedTree(stored)


def step_in_name(path: str) -> int | None:
    """Return the number at the end of a checkpoint's name, if there is one."""
    return number_of(path)


class SavedTree:
    """The structure of a checkpoint. Its methods take paths within it, such as `model/fc`.

    Only `require` and `check_files` need the checkpoint to be still open.

    Attributes:
        location: The path or URL of the checkpoint itself.
    """

    def __init__(self, stored: OpenCheckpoint) -> None:
        self._stored, self._graph, self.location = stored, stored.graph, stored.path

    def __contains__(self, path: str) -> bool:
        return self._graph.route(path) is not None

    def require(self, path: str) -> None:
        """Raise an error that lists similar paths if nothing is saved at `path`."""
        self._stored.find(path)

    def check_files(self) -> None:
        """Raise `CorruptError` if a file is missing or damaged. Array data is not read."""
        self._stored.check_files()

    def children(self, path: str = "") -> dict[Key, str]:
        """Return the path of each child of the mapping or object at `path`, by the child's key."""
        node = self._node(path)
        if node is None or node.keys is None:
            return {}
        below = (paths.join(path, segment) for segment in paths.segments_of(node))
        return dict(zip(node.keys, below, strict=True))

    def info(self, path: str) -> SavedInfo:
        """Return what an adapter recorded about the object at `path`, such as a model's config."""
        node = self._node(path)
        return {} if node is None else node.info or {}

    def outermost(self, path: str, matches: Callable[[SavedInfo], bool]) -> dict[str, SavedInfo]:
        """Find the matching objects at or below `path` that are not inside another match.

        Returns:
            What was recorded about each object, under the first path that leads to it.
        """
        graph = self._graph

        def info_of(index: int) -> SavedInfo:
            return graph.nodes[index].info or {}

        start, first_paths = graph.at((graph.route(path) or [ROOT])[-1]), dict[int, str]()
        for found, entry in graph.walk(start, path, lambda ref: not matches(info_of(ref.index))):
            if type(entry) is NodeRef:
                first_paths.setdefault(entry.index, found)
        return {found: info_of(index) for index, found in first_paths.items()}

    def _node(self, path: str) -> Node | None:
        route = self._graph.route(path) if path else [ROOT]
        return self._graph.node(self._graph.at(route[-1])) if route else None
