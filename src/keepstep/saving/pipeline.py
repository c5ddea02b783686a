"""The phases of one save.

Every save runs the same phases, with interchangeable parts. The format plans and writes the files.
The `Copy` stages the arrays at once, later or never. The `Destination` manages the folder. The
rendezvous coordinates one rank or many.
"""

import contextlib
import errno
import math
import time
from collections.abc import Iterator, Sequence
from functools import partial

from keepstep import job
from keepstep.adapters.execution_modes import use_session
from keepstep.formats.entries import EntryState, RunEntry
from keepstep.formats.finite import Findings
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.formats.write_plan import Committed, WriteJob, WritePlan
from keepstep.manifest import columns
from keepstep.manifest.schema import Head
from keepstep.options import CheckpointOptions
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.runtime import log
from keepstep.runtime.errors import KeepstepError, UnsupportedError, listed
from keepstep.runtime.nesting import Saving
from keepstep.runtime.walking import walking
from keepstep.runtime.warnings import warn
from keepstep.saving import overlapping
from keepstep.saving.capturing import Captured, Carried, capture
from keepstep.saving.divergence import NanBaseline
from keepstep.saving.report import PHASES, SaveReport, summary
from keepstep.saving.request import SaveRequest, Tidied
from keepstep.saving.staging import Copy
from keepstep.storage import syscalls
from keepstep.storage.progress_bar import ProgressBar
from keepstep.storage.store import Store


class Save:
    """One save. `begin` needs the live objects, and `finish` may then run on any thread.

    Attributes:
        carried: The values from earlier restores that still have no live object, and are saved
            again.
        only_for_keepstep: The paths that keepstep can restore from the files, but the format's own
            library cannot.
        plan: The write plan. Before `begin` it is an earlier save's plan, which is reused if it
            still fits.
    """

    def __init__(
        self,
        request: SaveRequest,
        copy: Copy,
        reading: Saving,
        earlier: WritePlan | None,
        *,
        shows_progress: bool,
    ) -> None:
        self._reading = reading
        self.request, self._format, self._copy = request, request.format, copy
        self.carried: Sequence[Carried] = ()
        self.only_for_keepstep: list[str] = []
        self._shows_progress = shows_progress
        self.plan = earlier
        self._phases = dict.fromkeys(PHASES, 0.0)
        self._began = time.perf_counter()
        self._captured_at = self._own_seconds = 0.0
        self._held_seconds: float | None = None
        self._tidied = Tidied()
        self._changed: list[str] = []
        self._saved_head: Head | None = None
        self._report: SaveReport | None = None

    def begin(self, root: object, rendezvous: Rendezvous) -> None:
        """Run the capture, plan and copy phases. A bad object or path raises here."""
        request = self.request
        with self._phase("plan"):
            request.destination.settle(rendezvous, self._format)
        with walking(), use_session(request.session), self._own_work(rendezvous):
            self._capture_plan_and_copy(root, rendezvous)

    def release_caller(self) -> None:
        """Record that training continues now, while the save finishes in the background."""
        self._held_seconds = time.perf_counter() - self._began

    def finish(self, rendezvous: Rendezvous) -> None:
        """Complete the copy, and run the write, commit and tidy phases."""
        request = self.request
        with self._phase("copy"), self._own_work(rendezvous):
            self._copy.finish()
        with job.store_for_rank(rendezvous, request.destination.store, request.options) as store:
            with _with_failure_notes(request.path):
                committed = self._write_to_free_path(store, rendezvous)
            with self._phase("tidy"):
                if committed is not None:
                    if request.on_commit is not None:
                        request.on_commit()
                    self._tidy(committed.head, rendezvous)
                report = None if committed is None else partial(self._report_so_far, committed)
                request.destination.end(rendezvous, self._own_seconds, report)
        if committed is None:
            assert request.overlap is not None
            request.overlap.is_on = False
            return
        self._report = self._report_so_far(committed)

    def announce(self) -> None:
        """Log the finished save, call the request's listeners, and warn if it has a problem."""
        if self._changed:
            # It has no `paths=`: a lost checkpoint matters even if the changed array is harmless.
            message = overlapping.dropped_message(self.request.path, self._changed)
            warn("overlapped-save-dropped", message)
            return
        assert self._report is not None
        log.info(f"Saved {summary(self._report)}")
        for path in self._tidied.deleted:
            log.info(f"Deleted {path}")
        for listener in self.request.listeners:
            listener(self._report)
        assert self._saved_head is not None
        self.request.divergence.warn_if_first(self.request.path, self._saved_head)

    def _report_so_far(self, committed: Committed) -> SaveReport:
        request, seconds = self.request, time.perf_counter() - self._began
        return SaveReport(
            request.path,
            request.step,
            committed.head.data_size,
            committed.bytes_written,
            seconds
            if self._held_seconds is None
            else self._held_seconds + self._copy.stall_after_return,
            seconds,
            dict(self._phases),
            self._began - request.called_at,
            committed.head.finite,
            *self._tidied,
        )

    def _capture_plan_and_copy(self, root: object, rendezvous: Rendezvous) -> None:
        # This is a separate method so that the views of live arrays are freed when it returns,
        # before the garbage collector is enabled again and traverses them all.
        with self._phase("capture"):
            request = self.request
            captured = capture(
                root,
                rendezvous,
                request.metadata,
                request.checks,
                request.annotators,
                as_columns=self._format.native,
            )
            self.carried, self._captured_at = captured.carried, time.time()
        with self._phase("plan"):
            plan = self.plan = self._make_plan(captured, rendezvous)
        with self._phase("copy"):
            self._copy.begin(plan, captured)

    def _make_plan(self, captured: Captured, rendezvous: Rendezvous) -> WritePlan:
        """Reuse the earlier write plan or make a new one. Report values that the format omits."""
        name = self.request.destination.store.split(self.request.path)[1]
        earlier = self.plan if rendezvous.size == 1 and self._format.native else None
        plan = (earlier and earlier.again(captured.body, captured.payloads)) or self._format.plan(
            captured.body, captured.payloads, rendezvous, name
        )
        if plan.left_out:
            if captured.on_loss is None:
                raise UnsupportedError(
                    f"The {self._format.name} format cannot hold {listed(list(plan.left_out))}. "
                    "Leave that out, or save in keepstep's format."
                )
            captured.on_loss(plan.left_out)
        self.only_for_keepstep = list(plan.only_for_keepstep)
        return plan

    def _write_to_free_path(self, store: Store, rendezvous: Rendezvous) -> Committed | None:
        """Write and commit. If the path turns out to be taken, repeat that at another path."""
        destination = self.request.destination
        with self._phase("tidy"):
            prepared = self._prepare() if destination.disk(rendezvous).leads else (0, None)
        try:
            return self._write_and_commit(store, rendezvous, *prepared)
        except OSError as error:
            if error.errno != errno.EBUSY or not destination.move(rendezvous):
                raise
        return self._write_and_commit(store, rendezvous, *prepared)

    def _write_and_commit(
        self, store: Store, rendezvous: Rendezvous, order: int, previous: str | None
    ) -> Committed | None:
        """Write and commit. Returns `None` instead if arrays changed during an overlapped copy.

        `order` and `previous` are the results of `_prepare`.
        """
        request, plan = self.request, self.plan
        assert plan is not None
        disk = request.destination.disk(rendezvous)
        path = request.path
        if job.is_relayed(request.options):
            # Rank 0 does all I/O, so every rank uses rank 0's form of the path.
            path = rendezvous.decide("placing a save", lambda: request.path)
        wanted = request.options.progress if request.options else None
        shown = wanted if self._shows_progress and rendezvous.rank == 0 else False
        with ProgressBar(f"Saving {path}", sum(plan.sizes), shown) as progress:
            write_job = WriteJob(
                store,
                path,
                self._head(order, plan),
                rendezvous,
                progress,
                conclude=partial(self._conclude, previous),
                needs_weights_checksum=request.destination.needs_weights_checksum,
                counted=request.counted,
                links=request.links,
                previous=previous,
                disk=disk,
                max_shard_bytes=(request.options or CheckpointOptions).max_shard_bytes,
            )
            writer = plan.writer(write_job)
            try:
                with self._phase("write"), self._own_work(rendezvous):
                    writer.write(self._copy.data())
                with self._phase("commit"):
                    self._changed = self._copy.changed(rendezvous)
                    return None if self._changed else writer.commit()
            finally:
                with self._phase("tidy"):
                    writer.close()

    def _prepare(self) -> tuple[int, str | None]:
        """Scan the folder, and return this save's sequence number and the previous checkpoint.

        The previous checkpoint is a path or `None`. An incremental save links its files, and new
        NaNs can be detected by comparing with it.
        """
        listing, earlier = self.request.destination.prepare()
        same_format = [e.path for e in earlier if e.format == self._format.name and not e.alias]
        order = listing.next_order(self.request.restored_order, self._captured_at)
        return order, same_format[-1] if same_format else None

    def _conclude(self, previous: str | None, head: Head, findings: Findings) -> Head:
        """Complete the manifest header just before the commit, or raise to prevent the commit."""
        self._reading.check()
        request, read_baseline = self.request, partial(self._read_baseline, previous)
        head = request.divergence.judge(head, findings, request.harmless, read_baseline)
        return request.destination.conclude(head, self._format)

    def _read_baseline(self, path: str | None) -> NanBaseline | None:
        """Read which arrays held NaN in the checkpoint at `path`, or return `None`."""
        with contextlib.suppress(OSError, KeepstepError):  # Then there is no baseline.
            if path and (found := self._format.detect_path(self.request.destination.store, path)):
                with contextlib.closing(found.open()) as stored:
                    return NanBaseline(stored.head, stored.graph.arrays)
        return None

    def _head(self, order: int, plan: WritePlan) -> Head:
        """Return the initial manifest header. The writer fills in the save id and the sizes."""
        request = self.request
        metrics = {k: v if math.isfinite(v) else str(v) for k, v in request.metrics.items()}
        return Head(
            columns.version_for(plan.body.arrays),
            "",
            order,
            self._captured_at,
            request.step,
            request.save_counter,
            metrics,
            0,
            lineage=request.lineage,
            linked_runs=list(request.linked_runs),
        )

    def _tidy(self, head: Head, rendezvous: Rendezvous) -> None:
        """After the commit, point pending values at the new files and prune the folder."""
        request, plan = self.request, self.plan
        assert plan is not None
        self._saved_head = head
        request.divergence.record(head, plan.body.arrays)
        is_on_one_disk = request.destination.disk(rendezvous).total == 1
        if (
            self._format.native
            and is_on_one_disk
            and not job.relays(rendezvous.rank, request.options)
        ):
            for carried in self.carried:
                carried.move(lambda: self._open_saved(head.save_id), plan.saved_index)
        saved = RunEntry(
            request.path, EntryState.COMMITTED, head.save_id, head, format=self._format.name
        )
        self._tidied = request.destination.tidy(rendezvous, saved)

    def _open_saved(self, save_id: str) -> OpenCheckpoint | None:
        """Open the checkpoint that this save has written, unless it was already replaced."""
        found = self._format.detect_path(self.request.destination.store, self.request.path)
        if found is None:
            return None
        stored = found.open()
        if stored.head.save_id == save_id and all(source.file for source in stored.sources):
            return stored
        stored.close()
        return None

    @contextlib.contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._phases[name] += time.perf_counter() - began

    @contextlib.contextmanager
    def _own_work(self, rendezvous: Rendezvous) -> Iterator[None]:
        """Measure a block without its rounds, in which every rank waits for the slowest."""
        began = time.monotonic() - rendezvous.seconds_in_rounds
        yield
        self._own_seconds += max(time.monotonic() - rendezvous.seconds_in_rounds - began, 0.0)


@contextlib.contextmanager
def _with_failure_notes(path: str) -> Iterator[None]:
    """Add notes to an `OSError` from the block: which save failed, and a hint if there is one."""
    try:
        yield
    except OSError as error:
        if not isinstance(error, KeepstepError):
            error.add_note(f"The save to {path!r} failed. Earlier checkpoints are unharmed.")
            if hint := syscalls.hint_for(error):
                error.add_note(hint)
        raise
