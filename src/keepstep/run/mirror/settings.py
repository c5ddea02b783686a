"""`Mirror`: where a run's second copy goes, and which saves it gets."""

import os
from collections.abc import Iterable, Set
from dataclasses import KW_ONLY, dataclass, replace

from keepstep.formats.entries import NATIVE
from keepstep.options import CheckpointOptions
from keepstep.policies import Keep, When
from keepstep.run.arguments import retention
from keepstep.run.folder import RunFolder
from keepstep.run.mirror.mirroring import Mirroring
from keepstep.run.mirror.places import MirroredPlaces
from keepstep.run.places import Places
from keepstep.storage.locate import Location, locate


@dataclass(frozen=True)
class Mirror:
    """A second, slower and safer place for some of a manager's saves.

    Checkpoints are copied there in the background, from their files. A restart takes the newest
    that verifies in either place.

    Attributes:
        directory: A run folder that all ranks can reach, such as one in a bucket.
        max_to_keep: How many of the latest checkpoints to keep there. `None` keeps all.
        when: Which saves to copy. By default all, as far as it can keep up. The last save before
            `close` or a preemption is always copied.
        keep: Policies that spare older checkpoints there. A save that one of them wants is
            copied whatever `when` says, and is never skipped.
        options: `storage`, `retry_seconds` and `direct_io` for that place. By default the
            manager's.

    Examples:
        >>> ckpt = keepstep.Checkpoint(seed=1)
        >>> mirror = keepstep.Mirror("safe/a", when=keepstep.policies.EveryMinutes(30))
        >>> with keepstep.CheckpointManager(ckpt, "scratch/a", mirror=mirror) as manager:
        ...     path = manager.save(7)
        >>> with keepstep.CheckpointManager(ckpt, "another-node/a", mirror=mirror) as manager:
        ...     print(manager.restore_or_initialize())
        /.../safe/a/ckpt-7
    """

    directory: Location
    max_to_keep: int | None = 5
    _: KW_ONLY
    when: When | None = None
    keep: Iterable[Keep] | Keep = ()
    options: CheckpointOptions | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "keep", retention(self.max_to_keep, self.when, self.keep))
        locate(self.directory, self.options)
        given = self.options or CheckpointOptions()
        if given.local or given.io_device or given.process_group or given.format != NATIVE:
            raise ValueError(
                "A mirror has the ranks and the format of its manager. Give its own options only "
                "storage, retry_seconds and direct_io."
            )


def places_of(
    local: RunFolder, mirror: Mirror | None, incremental: bool, restored_ids: Set[str]
) -> Places:
    """The places of a manager's run."""
    if mirror is None:
        return Places(local)
    folder = _folder_of(mirror, local)
    return MirroredPlaces(local, Mirroring(local, folder, mirror.when, incremental, restored_ids))


def _folder_of(mirror: Mirror, local: RunFolder) -> RunFolder:
    if not isinstance(mirror, Mirror):
        raise TypeError(f"mirror= takes a keepstep.Mirror(directory), not {mirror!r}.")
    options = local.options or CheckpointOptions()
    if options.format != NATIVE:
        raise ValueError("mirror= needs keepstep's own format.")
    own = mirror.options or options
    options = replace(
        options, storage=own.storage, retry_seconds=own.retry_seconds, direct_io=own.direct_io
    )
    keep = retention(mirror.max_to_keep, mirror.when, mirror.keep)
    folder = RunFolder(mirror.directory, local.name, mirror.max_to_keep, keep, options)
    is_other_server = "://" in folder.path and own.storage != (
        local.options and local.options.storage
    )
    if os.path.realpath(folder.path) == os.path.realpath(local.path) and not is_other_server:
        raise ValueError(f"{folder.path} cannot be its own mirror. Choose another place.")
    return folder
