"""The `Format` for DeepSpeed's checkpoint folders."""

import re
from dataclasses import replace
from functools import partial

from keepstep.formats import diagnose
from keepstep.formats.entries import EntryState, RunEntry, blank_head
from keepstep.formats.foreign import source_files
from keepstep.formats.foreign.deepspeed import names as file_names
from keepstep.formats.foreign.deepspeed import reader
from keepstep.formats.format import Detected, Format
from keepstep.runtime.errors import CorruptError, UnsupportedError
from keepstep.storage.store import Store

_DEFAULT_TAG = re.compile(r"global_step([0-9]{1,18})")


class DeepSpeedFormat(Format):
    """A folder with a model file and, under ZeRO, an optimizer file for each rank."""

    name, title = file_names.NAME, "DeepSpeed"
    folder_markers = (file_names.LATEST,)

    def detect_folder(self, store: Store, folder: str, names: list[str]) -> Detected | None:
        if not file_names.is_checkpoint(names):
            return None
        file_names.refuse_unsupported(folder, names)
        read = partial(reader.read, store, names)
        return source_files.detected(self.name, store, folder, [], read)._replace(is_step=True)

    def indexed_steps(self, store: Store, run: str, names: list[str]) -> list[RunEntry]:
        if (latest := file_names.latest_tag(store, run, names)) is None:
            return []
        found = (self._entry(store, store.join(run, n), is_latest=n == latest) for n in names)
        entries = [entry for entry in found if entry is not None]
        if entries and all(entry.name != latest for entry in entries):
            pointer = store.join(run, file_names.LATEST)
            error = diagnose.damaged(pointer, f"it names {latest!r}, which is not a checkpoint")
            lost = RunEntry(pointer, EntryState.DAMAGED, error=str(error), format="", ours=False)
            return [*sorted(entries, key=_step), lost]
        # DeepSpeed itself resumes from `latest`. A higher step may be a save that did not finish.
        return sorted(entries, key=lambda entry: (entry.name == latest, _step(entry)))

    def _entry(self, store: Store, path: str, *, is_latest: bool) -> RunEntry | None:
        """Describe an entry of a run folder, if it is a checkpoint that a restart may take."""
        entry = RunEntry(path, EntryState.COMMITTED, format=self.name, ours=False)
        try:
            names = store.names(path)
            if self.detect_folder(store, path, names) is None:
                return None
            numbered = _DEFAULT_TAG.fullmatch(entry.name)
            step = int(numbered[1]) if numbered else reader.step_of(store, names, path)
        except (NotADirectoryError, FileNotFoundError):
            return None
        except CorruptError as error:
            return replace(entry, state=EntryState.DAMAGED, error=str(error))
        except (UnsupportedError, OSError) as error:
            # A universal checkpoint is a converted copy that lies beside the original.
            unreadable = replace(entry, state=EntryState.UNREADABLE, error=str(error))
            return unreadable if is_latest else None
        return replace(entry, head=blank_head(step))


FORMAT = DeepSpeedFormat()


def _step(entry: RunEntry) -> int:
    return (entry.head.step or 0) if entry.head else 0
