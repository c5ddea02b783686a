"""Reads `torch.save` files without PyTorch, and without running any code that they refer to."""

import contextlib
from typing import Any

from keepstep.formats import diagnose
from keepstep.formats.foreign.foreign_checkpoint import ForeignCheckpoint
from keepstep.formats.foreign.origins import ForeignIndex
from keepstep.formats.foreign.pickles import plain
from keepstep.formats.foreign.pickles.parsing import Instance
from keepstep.formats.foreign.torch_save.archive_file import Archive, open_archive
from keepstep.formats.foreign.torch_save.tensor_records import TorchTranslator
from keepstep.graph.adapter import Info
from keepstep.manifest import dotted, module_metadata, paths
from keepstep.manifest.schema import ArrayRef, Atom, Entry, NodeRef, is_unreadable
from keepstep.runtime.errors import UnsupportedError


def read(path: str, found: ForeignIndex) -> ForeignCheckpoint:
    """Index the files in `found`. Several files are treated as the shards of one state dict."""
    roots, checksummed = [], True
    for index, source in enumerate(found.sources):
        assert source.file is not None
        with diagnose.reading(source.path):
            archive = open_archive(source.file)
            roots.append(root := add(found, archive, index, ""))
        if type(root) is Atom and is_unreadable(root):
            raise UnsupportedError(
                f"{root.text}. If you trust the file, load it yourself and save its state_dict() "
                "or plain values.",
                file=source.path,
            )
        checksummed &= archive.checksummed
    with diagnose.reading(path):
        found.body.root = roots[0] if len(roots) == 1 else dotted.merge(found.body, roots)
    return ForeignCheckpoint(path, "torch", found, checksummed=checksummed)


def add(found: ForeignIndex, archive: Archive, source: int, path: str) -> Entry:
    """Add one file's contents to a graph, and nest any state dicts by their dotted keys."""
    translator, body = TorchTranslator(found, archive, source), found.body
    root = translator.entry(archive.root, path)
    found.other_checks.append(archive.check_rest)
    if type(root) is NodeRef:
        node = body.nodes[root.index]
        for name, child in zip(node.keys or (), node.values, strict=False):
            if type(child) is ArrayRef and type(name) is str and name.isprintable():
                info = body.arrays[child.index]
                # Keep the key's original spelling.
                info.key = name if info.key == paths.spell(name) else info.key
    for ref, record, _ in translator.dicts:
        dotted.nest(body.nodes, ref.index, module_versions(record))
    return root


def module_versions(state_dict: Instance) -> dict[str, Info]:
    """Return a state dict's `_metadata` by module prefix, omitting the default of version 1."""
    metadata = plain.attributes(state_dict).get(module_metadata.ATTRIBUTE)
    found = {}
    with contextlib.suppress(AttributeError, TypeError, ValueError, plain.UnknownError):
        for prefix, level in plain.pairs(metadata) if type(metadata) is Instance else ():
            note = _as_json(level)
            is_valid = type(prefix) is str and note.get("version", 1) in range(1 << 16)
            if is_valid and (info := module_metadata.module_info(note)):
                found[prefix] = info
    return found


def _as_json(level: Instance) -> dict[str, Any]:
    """Convert a module's metadata, which may nest one level deep, as for spectral norm."""

    def flat(record: object) -> object:
        if type(record) is Instance:
            return {plain.value(key): plain.value(item) for key, item in plain.pairs(record)}
        return plain.value(record)

    return {plain.value(key): flat(item) for key, item in plain.pairs(level)}
