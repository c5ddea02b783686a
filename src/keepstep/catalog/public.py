"""The public functions that list, follow and delete the checkpoints of a folder."""

import errno
import time
from collections.abc import Callable, Iterator

from keepstep import tf_spellings
from keepstep.catalog import finding, history, lineage, scanning
from keepstep.catalog.listing import Listing
from keepstep.formats import table
from keepstep.formats.entries import EntryState, RunEntry
from keepstep.formats.format import Detected
from keepstep.options import CheckpointOptions
from keepstep.runtime import background, log
from keepstep.runtime.errors import UnsupportedError
from keepstep.storage.locate import Location, locate
from keepstep.storage.store import Store

_POLL_SECONDS = (0.05, 1.0)


def _listing(directory: Location, options: CheckpointOptions | None) -> Listing:
    listing = scanning.scan(*locate(directory, options))
    scanning.warn_of_damage(listing.checkpoints)
    return listing


def list_checkpoints(directory: Location, *, options: CheckpointOptions | None = None) -> list[str]:
    """The paths of the committed checkpoints in a folder, in the order they were saved.

    Args:
        directory: The run folder, which need not exist.
        options: Rarely needed settings, such as `storage`.

    Examples:
        >>> manager = keepstep.CheckpointManager(keepstep.Checkpoint(bias=np.ones(2)), "runs/a")
        >>> paths = [manager.save(step) for step in (10, 20)]
        >>> keepstep.list_checkpoints("runs/a")
        ['.../runs/a/ckpt-10', '.../runs/a/ckpt-20']
    """
    return [entry.path for entry in _listing(directory, options).valid]


@tf_spellings.keywords(checkpoint_dir="directory")
def latest_checkpoint(
    directory: Location, *, options: CheckpointOptions | None = None
) -> str | None:
    """The path of the checkpoint that a restart would take, or `None` if a folder has none.

    That is the one that was saved last, unless the run has been rolled back or has forked.

    Args:
        directory: The run folder, which need not exist.
        options: Rarely needed settings, such as `storage`.

    Raises:
        CorruptError: There are checkpoints, and all are known to be damaged.
        KeepstepError: The folder holds several runs, and the one saved last is behind another.

    Examples:
        >>> manager = keepstep.CheckpointManager(keepstep.Checkpoint(bias=np.ones(2)), "runs/a")
        >>> paths = [manager.save(step) for step in (10, 20)]
        >>> keepstep.latest_checkpoint("runs/a")
        '.../runs/a/ckpt-20'
    """
    listing = _listing(directory, options)
    if (latest := listing.latest()) is None:
        return None
    scanning.warn_of_fork(listing, latest)
    return latest.path


@tf_spellings.keywords(checkpoint_dir="directory")
def checkpoints_iterator(
    directory: Location,
    timeout: float | None = None,
    *,
    options: CheckpointOptions | None = None,
    min_interval_secs: float = 0,
    timeout_fn: Callable[[], bool] | None = None,
) -> Iterator[str]:
    """Yield the latest checkpoint of a folder, and again whenever there is a newer one.

    A consumer that is slower than the writer skips checkpoints, and always gets the latest.

    Args:
        directory: The run folder, which need not exist yet.
        timeout: Stop after waiting this many seconds for a new one. `None` waits for ever.
        options: Rarely needed settings, such as `storage`.
        min_interval_secs: The least time from one path to the next.
        timeout_fn: Is called after each timeout. Iteration stops if it returns true, and waiting
            continues otherwise.

    Examples:
        >>> manager = keepstep.CheckpointManager(keepstep.Checkpoint(bias=np.ones(2)), "runs/a")
        >>> paths = [manager.save(step) for step in (10, 20)]
        >>> for path in keepstep.checkpoints_iterator("runs/a", timeout=0.1):
        ...     print(path)
        /.../runs/a/ckpt-20
    """
    yielded = _Yielded()
    began, pause = time.monotonic(), _POLL_SECONDS[0]
    while True:
        latest = _furthest_on(_listing(directory, options))
        if latest is not None and yielded.add(latest):
            not_before = time.monotonic() + min_interval_secs
            yield latest.path
            if (early := not_before - time.monotonic()) > 0:
                time.sleep(early)
            began, pause = time.monotonic(), _POLL_SECONDS[0]
            continue
        left = pause if timeout is None else began + timeout - time.monotonic()
        if left > 0:
            time.sleep(min(pause, left))
        elif timeout_fn is None or timeout_fn():
            return
        else:
            began = time.monotonic()
        pause = min(pause * 2, _POLL_SECONDS[1])


def _furthest_on(listing: Listing) -> RunEntry | None:
    """Return the latest checkpoint of the run that has trained furthest.

    A restart raises an error if the choice of run is ambiguous. This does not, so that a stray save
    into the folder cannot stop an evaluator.
    """
    if not listing.runs:
        return listing.latest()
    run_id = list(lineage.contenders(listing.runs, listing.decisions))[-1]
    return listing.other_library_ahead_of(run_id) or listing.of_run(run_id).latest()


class _Yielded:
    """Remembers which checkpoints `checkpoints_iterator` has yielded."""

    def __init__(self) -> None:
        self._order, self._save_id = 0, ""
        self._others: set[tuple[str, float]] = set()

    def add(self, entry: RunEntry) -> bool:
        """Record a checkpoint if it is newer than the earlier ones, and return whether it is."""
        assert entry.head is not None
        if not entry.ours:  # Other libraries store no sequence number or save id.
            is_new = (entry.path, entry.head.time) not in self._others
            self._others.add((entry.path, entry.head.time))
            return is_new
        # If the run folder was emptied, the sequence numbers may start again, but the save id still
        # increases.
        is_new = entry.head.order > self._order or entry.save_id > self._save_id
        if is_new:
            self._order, self._save_id = entry.head.order, entry.save_id
        return is_new


def delete(path: Location, *, options: CheckpointOptions | None = None) -> None:
    """Delete one checkpoint, in such a way that a crash cannot leave a damaged one behind.

    Only the checkpoint's own files are deleted, and other files in its folder stay. If the path is
    a symlink, only the link is deleted. In a distributed job, call this on one rank.

    Args:
        path: The checkpoint.
        options: Rarely needed settings, such as `storage`.

    Raises:
        NotFoundError: There is no checkpoint at the path.
        UnsupportedError: It is a run folder, a part of a checkpoint, or a model's folder.
        OSError: Another process is saving to it.

    Examples:
        >>> manager = keepstep.CheckpointManager(keepstep.Checkpoint(bias=np.ones(2)), "runs/a")
        >>> paths = [manager.save(step) for step in (10, 20)]
        >>> keepstep.delete("runs/a/ckpt-20")
        >>> manager.latest_checkpoint
        '.../runs/a/ckpt-10'
    """
    store, target = locate(path, options, is_written=True)
    background.wait_for(target)
    if store.is_alias(target):
        if scanning.inspect(store, target).state is EntryState.UNRELATED:
            # The symlink may point to a whole run.
            _check_one_file(finding.identify(store, target), target)
        _delete_file(store, target)
    elif (entry := scanning.inspect(store, target)).is_checkpoint or entry.has_leftovers:
        if not table.writable(entry.format).delete(store, entry):
            cause = "Not deleted, since another save may be at work there. Try again after it"
            raise OSError(errno.EBUSY, cause, target)
    else:
        _check_one_file(finding.identify(store, target), target)
        _delete_file(store, target)
    log.info(f"Deleted {target}")


def delete_run(directory: Location, run_id: str) -> list[str]:
    """Delete the checkpoints and the history of one run in a folder. Returns the deleted paths.

    The oldest are deleted first, so the run can still be resumed if this is interrupted.

    Raises:
        NotFoundError: The folder has no such run.
    """
    store, folder = locate(directory, is_written=True)
    runs = scanning.scan(store, folder).all_runs
    if run_id not in runs:
        raise lineage.no_such_run(folder, run_id, list(runs))
    for entry in runs[run_id]:
        delete(entry.path)
    history.delete(store, folder, run_id)
    return [entry.path for entry in runs[run_id]]


def _delete_file(store: Store, path: str) -> None:
    store.delete(path)
    store.sync_folder(store.split(path)[0])


def _check_one_file(found: Detected | Listing, path: str) -> None:
    """Raise `UnsupportedError` unless `found` is a single-file checkpoint at exactly `path`."""
    if isinstance(found, Listing):
        raise UnsupportedError(
            f"{path} refers to a whole run, so nothing was deleted. Pass one of its checkpoints, "
            "or delete one run with `keepstep rm PATH --run ID`. `keepstep ls` shows both."
        )
    if not (found.one_file and found.path == path):
        raise UnsupportedError(
            f"{path} is not one whole checkpoint that keepstep can delete, so nothing was deleted. "
            f"It leads to {found.path}. Pass that path, or remove the files yourself."
        )
