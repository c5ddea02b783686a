"""The same for the readers of other formats, and for the command on top of them.

Each specimen is a list of parts, of which one is edited. Checksums are then made right, so that
the edit reaches the parser behind them.
"""

import io
import json
import shutil
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np

import keepstep
from keepstep.cli import diff, ls_verify, show
from keepstep.formats.foreign.tensorflow import (
    bundle_names,
    coding,
    element_types,
    index_table,
    messages,
    state_file,
    writer,
)
from keepstep.formats.table import formats
from keepstep.storage.local import LocalStore

# These load when their format is met, which would be after the code is instrumented.
PRELOADED = (*formats(), state_file, writer)
ODD_BYTES = [
    b"",
    b"\0",
    b"\xff" * 9 + b"\1",
    b"\x80" * 4 + b"\x08",
    b"-1",
    b"9" * 19,
    b"[]",
    b"../",
]
SPECIMENS = sorted(Path(__file__).with_name("specimens").iterdir())
DEEPSPEED = sorted(Path(__file__).parents[1].glob("tests/foreign/stored/deepspeed/*/global_step*"))
STATE = b"""model_checkpoint_path: "ckpt"
all_model_checkpoint_paths: "ckpt"
all_model_checkpoint_timestamps: 1.5"""
GRAPH = bundle_names.GRAPH.encode()


def _records(prefix):
    file = LocalStore().open(f"{prefix}.index")
    records = dict(index_table.read(file))
    file.close()
    return records


def _first_block(records):
    block, out = index_table.Block(2), bytearray()
    for key in sorted(records):
        block.add(key, records[key])
    block.append_to(out)
    return bytes(out[:-4])


def _objects():
    """A Keras 3 model, both kinds of optimizer, an iterator, a list and a cycle."""
    children = [
        {"model": 1, "optimizer": 5, "old": 9, "data": 10, "save_counter": 8},
        *({"_functional": 2, "up": 0}, {"_operations": 3}, {"0": 11, "1": 4}, {"_kernel": 12}),
        {"_variables": 6, "_trainable_variables": 7, "_iterations": 8, "_momentums": 6},
        *({"0": 13}, {"0": 12}, {}, {"iter": 8, "words": 14}, {}, {}, {}, {}, {}),
    ]
    graph = messages.Graph()
    for edges in children:
        graph.nodes.add(children=[{"node": n, "name": k.encode()} for k, n in edges.items()])
    keys = {
        8: bundle_names.key(bundle_names.COUNTER, bundle_names.VALUE),
        10: "it",
        12: "w",
        13: "m",
        14: "words",
    }
    for at, key in keys.items():
        graph.nodes[at].attributes.add(
            name=bundle_names.VALUE.encode(), key=key.encode(), full_name=b"a/w"
        )
    graph.nodes[9].slots.add(variable=12, name=b"m", node=13)
    return graph.SerializeToString()


class Target:
    def __init__(self, folder):
        self.folder, self.outcomes = folder / "formats", Counter()
        tree = {"a.w": np.arange(6.0).reshape(2, 3), "a.b": np.ones(2, "i1"), "none": np.ones(0)}
        for format in ("safetensors", "torch"):
            keepstep.save(folder / format, tree, options=keepstep.CheckpointOptions(format))
        keepstep.save(
            folder / "own",
            tree | {"more": [1, "x"]},
            options=keepstep.CheckpointOptions("tensorflow"),
        )
        np.savez(folder / "a.npz", f=np.asfortranarray(tree["a.w"]), **tree)
        self.own_data = (folder / "own.data-00000-of-00001").read_bytes()
        self.tensors, self.theirs = (folder / "safetensors").read_bytes(), self._their_records()
        self.specimens = [
            (self._write_theirs, self.theirs),
            (self._write_theirs, {GRAPH: _objects()}),
            (self._write_raw_index, {b"": index_table.encode(self.theirs.items())}),
            (self._write_block, {b"": _first_block(self.theirs)}),
            (self._write_own, {b"": _records(folder / "own")[b""]}),
            (self._write_state, {b"": STATE}),
            (self._write_file, {b"": self.tensors}),
            (
                self._write_shards,
                {b"": json.dumps({"weight_map": {"a.w": "1.safetensors"}}).encode()},
            ),
            *(
                (self._write_file, {b"": (folder / name).read_bytes()})
                for name in ("a.npz", "torch")
            ),
            *((self._write_zip, self._members(folder / name)) for name in ("a.npz", "torch")),
            *map(self._stored, SPECIMENS),
            *((self._write_zips, self._pickles(folder)) for folder in DEEPSPEED),
        ]
        for number in range(len(self.specimens)):  # This imports libraries before memory is capped.
            self.try_bytes(bytes([number]))
        assert set(self.outcomes) == {"loaded"}, f"An unedited specimen is refused: {self.outcomes}"

    def random_input(self, rng):
        return rng.randbytes(2 + 5 * rng.choice([1, 1, 2, 3]))

    def first_inputs(self):
        return [bytes([number]) + bytes(6) for number in range(len(self.specimens))]

    def try_bytes(self, data):
        """The first byte picks a specimen, the second a part, and each five after them an edit."""
        data = data.ljust(2, b"\0")
        write, parts = self.specimens[data[0] % len(self.specimens)]
        key = list(parts)[data[1] % len(parts)]
        part = bytearray(parts[key])
        for start in range(2, min(len(data) - 4, 42), 5):
            at, (how, byte, length) = (
                int.from_bytes(data[start : start + 2]),
                data[start + 2 : start + 5],
            )
            at %= len(part) or 1
            if how % 32 == 31:
                del part[at:]
            elif how % 4:
                part[at : at + 1] = [
                    byte if how % 4 == 1 else (sum(part[at : at + 1]) + byte % 5 - 2) % 256
                ]
            else:
                part[at : at + length % 4] = ODD_BYTES[byte % len(ODD_BYTES)]
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        path = str(write(parts | {key: bytes(part)}))
        reads = (keepstep.load, _restore, ls_verify.verify, _show, _compare)
        for read in reads:
            try:
                read(path)
                self.outcomes["loaded"] += 1
            except keepstep.KeepstepError as error:
                self.outcomes[type(error).__name__] += 1

    def _their_records(self):
        self.data, records = b"", {b"": messages.Header(shards=1).SerializeToString()}
        whole = messages.Entry(dtype=1, shape=messages.shape((2, 2)))
        for row in range(2):
            whole.slices.add(ranges=[{"start": row, "length": 1}, {}])
            records[coding.slice_key(b"w", [(row, 1), (0, -1)])] = self._entry(
                "float32", (1, 2), bytes(8)
            )
        return records | {
            b"w": whole.SerializeToString(),
            b"m": self._entry("float32", (2, 2), bytes(16)),
            bundle_names.key(bundle_names.COUNTER, bundle_names.VALUE).encode(): self._entry(
                "int64", (), bytes(8)
            ),
            b"words": self._entry("string", (2,), *element_types.encode("string", [b"ab", b""])),
            b"it_STATE": self._entry("variant", (1,), *element_types.encode("variant", [b"state"])),
        }

    def _entry(self, dtype, shape, data, crc=None):
        entry = messages.Entry(dtype=element_types.CODES[dtype], shape=messages.shape(shape))
        entry.offset, entry.size = len(self.data), len(data)
        entry.crc, self.data = (
            coding.mask(coding.crc(data) if crc is None else crc),
            self.data + data,
        )
        return entry.SerializeToString()

    def _write_bundle(self, index, data):
        (self.folder / "ckpt.index").write_bytes(index)
        (self.folder / "ckpt.data-00000-of-00001").write_bytes(data)
        return self.folder

    def _write_theirs(self, parts):
        sound, graph = self.data, element_types.encode("string", [parts.get(GRAPH) or _objects()])
        records = self.theirs | parts | {GRAPH: self._entry("string", (), *graph)}
        data, self.data = self.data, sound
        return self._write_bundle(index_table.encode(records.items()), data)

    def _write_raw_index(self, parts):
        return self._write_bundle(parts[b""], self.data)

    def _write_block(self, parts):
        out, index = (
            bytearray(parts[b""] + coding.seal(coding.crc(parts[b""]))),
            index_table.Block(1),
        )
        index.add(b"z", b"\0" + coding.varint(max(len(parts[b""]) - 1, 0)))
        footer = (index_table.Block(1).append_to(out) + index.append_to(out)).ljust(40, b"\0")
        return self._write_bundle(out + footer + bundle_names.MAGIC, self.data)

    def _write_own(self, parts):
        records = _records(self.folder.parent / "own") | parts
        return self._write_bundle(index_table.encode(records.items()), self.own_data)

    def _write_state(self, parts):
        (self.folder / "checkpoint").write_bytes(parts[b""])
        return self._write_theirs({})

    def _write_file(self, parts):
        (self.folder / "file").write_bytes(parts[b""])
        return self.folder / "file"

    def _write_shards(self, parts):
        (self.folder / "1.safetensors").write_bytes(self.tensors)
        (self.folder / "model.safetensors.index.json").write_bytes(parts[b""])
        return self.folder

    def _stored(self, path):
        if path.is_dir():
            files = sorted(filter(Path.is_file, path.rglob("*")))
            return self._write_folder, {file.relative_to(path): file.read_bytes() for file in files}
        if zipfile.is_zipfile(path):
            return self._write_zip, self._members(path)
        return self._write_file, {b"": path.read_bytes()}

    def _write_folder(self, parts):
        for name, data in parts.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(data)
        return self.folder

    def _members(self, path):
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}

    def _pickles(self, folder):
        """The pickle in each of a folder's `torch.save` files, by that file and its name there."""
        return {
            (file, name): data
            for file in sorted(folder.iterdir())
            for name, data in self._members(file).items()
            if name.endswith("data.pkl")
        }

    def _write_zips(self, parts):
        for (file, name), data in parts.items():
            self._write_zip(self._members(file) | {name: data}).rename(self.folder / file.name)
        return self.folder

    def _write_zip(self, parts):
        with zipfile.ZipFile(memory := io.BytesIO(), "w") as archive:
            for name, data in parts.items():
                archive.writestr(name, data)
        return self._write_file({b"": memory.getvalue()})


def _restore(path):
    repr(keepstep.Checkpoint(none=None, model={}).restore(path, partial=True).expect_partial())


def _show(path):
    show.run(path, [], True, None)


def _compare(path):
    diff.run(path, path, ("", ""), None)
