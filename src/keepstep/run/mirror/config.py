"""`Mirror`: the user's configuration of where a run is mirrored, and which saves are copied."""

import os
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, fields, replace

from keepstep.formats.entries import NATIVE
from keepstep.options import CheckpointOptions
from keepstep.policies import Keep, When
from keepstep.run.arguments import retention, save_policies
from keepstep.run.tier import Tier
from keepstep.storage.locate import Location, locate
from keepstep.storage.urls import without_secrets


@dataclass(frozen=True)
class Mirror:
    """A second, slower and safer location for some of a manager's saves.

    Checkpoints are copied there in the background, from their local files. A restart takes the
    newest valid checkpoint in either location.

    Attributes:
        directory: A run folder that all ranks can reach, such as one in a bucket.
        max_to_keep: How many of the latest checkpoints to keep there. `None` keeps all.
        when: Which saves to copy. By default all of them, as long as the copies keep up. The last
            save before `close` or a preemption is always copied.
        keep: Policies that keep older checkpoints in the mirror. The default is the manager's
            policies, and `()` means none. A save that one of them would keep is copied whatever
            `when` says.
        options: `storage`, `retry_seconds` and `direct_io` for the mirror. By default the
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
    when: Iterable[When] | When | None = None
    keep: Iterable[Keep] | Keep | None = None
    options: CheckpointOptions | None = None

    def __repr__(self) -> str:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values["directory"] = without_secrets(self.directory)
        return f"Mirror({', '.join(f'{name}={value!r}' for name, value in values.items())})"

    def __post_init__(self) -> None:
        policies = retention(self.max_to_keep, () if self.keep is None else self.keep).policies
        object.__setattr__(self, "keep", None if self.keep is None else policies)
        object.__setattr__(self, "when", save_policies(self.when) or None)
        locate(self.directory, self.options, is_written=True)
        given = self.options or CheckpointOptions()
        if given.local or given.io_device or given.process_group or given.format != NATIVE:
            raise ValueError(
                "A mirror has the ranks and the format of its manager. Give its own options only "
                "storage, retry_seconds and direct_io."
            )


def mirror_tier(mirror: Mirror, local: Tier) -> Tier:
    """Create the mirror's `Tier` from the user's configuration and the manager's local tier."""
    if not isinstance(mirror, Mirror):
        raise TypeError(f"mirror= takes a keepstep.Mirror(directory), not {mirror!r}.")
    options = local.options or CheckpointOptions()
    if options.format != NATIVE:
        raise ValueError("mirror= needs keepstep's own format.")
    own = mirror.options or options
    options = replace(
        options, storage=own.storage, retry_seconds=own.retry_seconds, direct_io=own.direct_io
    )
    keep = local.retention.policies if mirror.keep is None else mirror.keep
    folder = Tier(mirror.directory, local.name, retention(mirror.max_to_keep, keep), options)
    is_other_server = "://" in folder.path and own.storage != (
        local.options and local.options.storage
    )
    if os.path.realpath(folder.path) == os.path.realpath(local.path) and not is_other_server:
        raise ValueError(f"{folder.path} cannot be its own mirror. Choose another place.")
    return folder
