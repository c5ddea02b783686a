"""The `Format` for TensorFlow checkpoints.

The reader and the writer need the `formats` extra, so they are imported only on first use.
"""

import contextlib
import re
from collections.abc import Container, Iterator, Mapping
from functools import partial

from keepstep.formats import detect, diagnose, leases
from keepstep.formats.entries import OnError, RunEntry
from keepstep.formats.foreign.export_format import ExportFormat
from keepstep.formats.foreign.origins import ForeignIndex
from keepstep.formats.foreign.source_files import detected
from keepstep.formats.foreign.temp_files import DELETING, SAVING, TempFiles, claims
from keepstep.formats.foreign.tensorflow import bundle_names, omissions, run_listing
from keepstep.formats.format import Detected, Probe
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.formats.write_plan import WriteJob
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import Body, Head
from keepstep.runtime.errors import UnsupportedError
from keepstep.storage.store import Store

_V1_SHARD = re.compile(r".+-0+-of-[0-9]+")


class TensorFlowFormat(ExportFormat[None]):
    """An index and data files that share a prefix."""

    name, title = run_listing.NAME, "TensorFlow"
    default_name = "ckpt"
    model_marker = "saved_model.pb"
    folder_markers = (bundle_names.STATE, model_marker)
    keeps_runs = True

    def detect_path(self, store: Store, path: str) -> Detected | None:
        if not store.exists(path + bundle_names.INDEX):
            return None
        return detected(self.name, store, path, [], partial(_read, store))

    def detect_member(self, store: Store, path: str) -> Detected | None:
        folder, name = store.split(path)
        prefix = bundle_names.prefix_of(name)
        if prefix is None:
            return None
        found = self.detect_path(store, store.join(folder, prefix))
        if found is None and bundle_names.DATA.fullmatch(name):
            index = store.join(folder, prefix + bundle_names.INDEX)
            cause = f"{diagnose.absence(store, index)}, though its data is there"
            raise diagnose.damaged(index, cause)
        return found

    def detect_folder(self, store: Store, folder: str, names: list[str]) -> Detected | None:
        """Detect a SavedModel's variables, given the model's folder or its `variables` folder."""
        below = store.join(folder, "variables")
        if "variables" in names and (
            found := self.detect_path(store, store.join(below, "variables"))
        ):
            return found
        return self.detect_path(store, below) if "variables" + bundle_names.INDEX in names else None

    def explain_file(self, probe: Probe) -> None:
        if run_listing.is_table(probe.file):
            raise UnsupportedError(
                "it is in TensorFlow's single-file V1 format of before 2017, or is an index that "
                "has been renamed. Load a V1 file with tf.compat.v1.train.Saver and save it again"
            )

    def explain_folder(self, store: Store, folder: str, names: list[str]) -> None:
        diagnose.refuse_unfinished_download(store, store.join(folder, "variables.index"))
        if shards := sorted(filter(_V1_SHARD.fullmatch, names)):
            with contextlib.suppress(IsADirectoryError):
                detect.in_file(store, store.join(folder, shards[0]))

    def explain_absence(self, store: Store, path: str) -> None:
        diagnose.refuse_unfinished_download(store, path + bundle_names.INDEX)
        folder, name = store.split(path)
        shard = re.compile(re.escape(name) + r"(\.data)?-0+-of-[0-9]+")
        try:
            shards = sorted(filter(shard.fullmatch, store.names(folder)))
        except OSError:
            return
        if shards:  # This raises an error about a lost index, or about the V1 format.
            detect.in_file(store, store.join(folder, shards[0]))

    def inspect(self, store: Store, path: str) -> RunEntry | None:
        return run_listing.inspect(store, path) if store.exists(path + bundle_names.INDEX) else None

    def list_run(
        self, store: Store, run: str, names: list[str], on_error: OnError
    ) -> list[RunEntry]:
        return run_listing.list_run(store, run, names, on_error)

    def names_with_header(self, entries: Mapping[str, bool]) -> list[str]:
        return [name for name in entries if name.endswith(bundle_names.INDEX)]

    def has_head(self, store: Store, path: str) -> bool:
        prefix = path.removesuffix(bundle_names.INDEX)
        return prefix != path and run_listing.has_index(store, prefix)

    def read_head(self, store: Store, path: str) -> Head | None:
        if not self.has_head(store, path):
            return None
        entry = run_listing.inspect(store, path.removesuffix(bundle_names.INDEX))
        return entry.head if entry.ours else None

    def pin_path(self, store: Store, path: str, pin: str) -> str:
        return f"{path}.{pin}"

    def has_rival(self, store: Store, path: str, save_id: str) -> bool:
        return leases.has_rival(store, claims(store, path, SAVING, save_id), save_id)

    def delete(self, store: Store, entry: RunEntry) -> bool:
        from keepstep.formats.foreign.tensorflow import writer

        return writer.delete(store, entry)

    def known_dtypes(self) -> Container[str]:
        from keepstep.formats.foreign.tensorflow import element_types

        return element_types.CODES

    def arrange(self, body: Body) -> tuple[None, list[str]]:
        return None, []  # keepstep's own graph is stored too, so nothing is left out.

    def only_for_keepstep(self, body: Body) -> list[str]:
        return omissions.find(body)

    def replaced_weights(self, store: Store, path: str) -> Iterator[str]:
        from keepstep.formats.foreign.tensorflow import writer

        if store.exists(index := path + bundle_names.INDEX):
            yield from writer.data_files(store, path) or [index]

    def write(
        self, files: TempFiles, job: WriteJob, body: Body, arranged: None, payloads: list[Payload]
    ) -> None:
        from keepstep.formats.foreign.tensorflow import writer

        writer.write(files, job, body, payloads)

    def commit(self, files: TempFiles, job: WriteJob) -> None:
        from keepstep.formats.foreign.tensorflow import writer

        deletions = claims(job.store, job.path, DELETING, files.save_id)
        leases.wait_for_deletions(job.store, deletions, job.path)
        super().commit(files, job)
        writer.after_commit(files, job)


def _read(store: Store, prefix: str, found: ForeignIndex) -> OpenCheckpoint:
    from keepstep.formats.foreign.tensorflow import reader

    return reader.Bundle(store, prefix, found)


FORMAT = TensorFlowFormat()
