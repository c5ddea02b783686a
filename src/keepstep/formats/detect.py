"""Detects the format of a path by trying each registered format in turn."""

from contextlib import closing, suppress

from keepstep.formats import compressed_files, diagnose, table
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.format import Detected, Probe
from keepstep.runtime.errors import NotFoundError, listed
from keepstep.storage.store import Store


def by_path(store: Store, path: str) -> Detected | None:
    """Detect a checkpoint at exactly this path: a native folder or a TensorFlow prefix."""
    for format in table.formats():
        if found := format.detect_path(store, path):
            return found
    return None


def in_file(store: Store, path: str) -> Detected | None:
    """Detect the checkpoint that a file is, or belongs to.

    Raises an error if the file is recognized as damaged or unsupported.
    """
    for format in table.formats():
        if found := format.detect_member(store, path):
            return found
    with diagnose.reading(path), closing(store.open(path)) as file:
        start = diagnose.start_of(file, compressed_files.HEADER_SIZE)
        if cause := compressed_files.packing(start):
            raise diagnose.packed(path, cause)
        probe = Probe(store, file, start[: diagnose.PROBE_SIZE])
        if cause := diagnose.describe_wrong_content(probe.start):
            raise MalformedError(cause)
        for format in table.formats():
            if found := format.detect_file(probe):
                return found
        for format in table.formats():
            format.explain_file(probe)
        if probe.start.startswith(compressed_files.ZIP_SIGNATURES):
            raise diagnose.packed(path, compressed_files.ZIP)
        if not any(probe.start):
            raise MalformedError(f"it begins with nothing but zeros, {diagnose.CUT_SHORT}")
    return None


def in_folder(store: Store, folder: str, names: list[str]) -> Detected | None:
    """Detect the checkpoint in a folder, given the names of the folder's entries."""
    for format in table.formats():
        if found := format.detect_folder(store, folder, names):
            return found
    return None


def in_file_or_folder(store: Store, path: str) -> Detected | None:
    """Call `in_file` or `in_folder`, depending on whether the path is a file or a folder."""
    try:
        names = store.names(path)
    except NotADirectoryError:
        return in_file(store, path)
    return in_folder(store, path, names)


def explain_folder(store: Store, folder: str, names: list[str]) -> None:
    """Raise an error that explains why a folder is not a checkpoint, if the reason is known."""
    for format in table.formats():
        format.explain_folder(store, folder, names)
    files = sorted(filter(table.suffix_pattern().search, names))
    for name in filter(is_named_as_packed, files):
        with suppress(IsADirectoryError):
            in_file(store, store.join(folder, name))
    if files:
        has_archive = any(name.endswith(compressed_files.SUFFIXES) for name in files)
        unpack = " Unpack it first, if it is an archive." if has_archive else ""
        raise NotFoundError(
            f"There is no checkpoint at {folder}. Did you mean {listed(files)} in it?{unpack}"
        )


def is_named_as_packed(name: str) -> bool:
    """Return whether a name looks like a compressed checkpoint file, such as `best.pt.gz`."""
    unpacked = compressed_files.unpacked_name(name)
    is_data = unpacked.endswith(table.ALSO_DATA)
    return unpacked != name and not is_data and bool(table.suffix_pattern().search(unpacked))


def explain_absence(store: Store, path: str) -> None:
    """Raise an error that explains why a path is missing, if the files next to it show why."""
    diagnose.refuse_unfinished_download(store, path)
    for format in table.formats():
        format.explain_absence(store, path)
    folder, name = store.split(path)
    try:
        names = store.names(folder)
    except OSError:
        return
    if packed := sorted(
        n for n in names if n != name and compressed_files.unpacked_name(n) == name
    ):
        raise NotFoundError(
            f"There is no checkpoint at {path}, but {listed(packed)} is beside it. Unpack that "
            "first."
        )
