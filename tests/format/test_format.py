"""The files themselves, read and written by others than keepstep."""

import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import keepstep
from keepstep.formats.native import data_files
from keepstep.manifest import boxes, codec
from keepstep.manifest.schema import Box
from tests.support import files
from tests.support.compare import assert_same
from tests.support.warns import ignoring


@pytest.mark.parametrize("blocking", [True, False])
def test_safetensors_opens_every_data_file_and_finds_the_same_values(path, monkeypatch, blocking):
    monkeypatch.setattr(data_files, "FILE_BYTES", 100)
    dtypes = [
        torch.bool,
        torch.float64,
        torch.bfloat16,
        torch.int32,
        torch.float8_e4m3fn,
        torch.complex64,
    ]
    state = {f"t{i}": torch.rand(3, 3).to(dtype).T for i, dtype in enumerate(dtypes)}
    state |= {
        "empty": torch.ones(4, 0),
        "scalar": torch.tensor(1),
        "big": torch.rand(5 << 20),
        'é"\n': torch.ones(1),
    }
    odd = {
        "__metadata__": torch.ones(1),
        "c128": torch.ones(2, dtype=torch.complex128),
        "k" * 9000: torch.ones(1),
    }
    ckpt = keepstep.Checkpoint(state | odd)
    ckpt.write(path, blocking=blocking)
    assert_same(keepstep.load(path, framework="torch"), state | odd)

    found = {}
    for file in files.data_files(path):
        found |= load_file(file)
        assert (8 + int.from_bytes(file.read_bytes()[:8], "little")) % 4096 == 0
    assert len(files.data_files(path)) > 2
    assert len(found) == len(state | odd)
    assert_same({key: found[key] for key in state}, state)
    assert_same(found["c128"].view(torch.complex128), odd["c128"])


def test_a_state_without_arrays_still_has_a_data_file(path):
    keepstep.save(path, {"step": 1})
    with safetensors.safe_open(files.data_files(path)[0], "numpy") as file:
        assert file.keys() == []


def test_a_header_that_would_be_too_large_is_split_over_files(path, monkeypatch):
    monkeypatch.setattr(data_files, "_HEADER_BYTES", 20_000)
    keepstep.save(path, {"\1" * 200 + str(i): np.ones(1) for i in range(100)})
    assert all(file.stat().st_size < 21_000 for file in files.data_files(path))


def test_a_listing_reads_only_heads(run):
    path = Path(keepstep.save(run / "a", list(range(999))))
    files.flip(path / "manifest.json", -9)
    assert keepstep.list_checkpoints(run) == [str(path)]


def write_sharded(folder, array, ranks):
    """Write from the specification, as several ranks would: a file and a table each."""
    folder.mkdir()
    save_id, tables = "ab" * 12, []
    for rank, shards in enumerate(ranks):
        data, chunks = b"header", []
        for start, shape in shards:
            raw = array[boxes.slices(Box(start, shape))].tobytes()
            chunks.append(
                [0, 0, len(data), len(raw), xxhash.xxh3_128_hexdigest(raw), [start, shape]]
            )
            data += raw
        name, header = f"data-{save_id}-{rank}.safetensors", xxhash.xxh3_128_hexdigest(b"header")
        (folder / name).write_bytes(data)
        entry = {"name": name, "size": len(data), "header_size": 6, "header_checksum": header}
        table, name = (
            json.dumps({"files": [entry], "chunks": chunks}).encode(),
            f"chunks-{save_id}-{rank}.json",
        )
        (folder / name).write_bytes(table)
        tables.append(
            {"name": name, "size": len(table), "checksum": xxhash.xxh3_128_hexdigest(table)}
        )
    head = {
        "version": 1,
        "save_id": save_id,
        "order": 1,
        "time": 0,
        "step": None,
        "save_counter": 0,
    }
    body = {
        "root": ["node", 0],
        "nodes": [{"kind": "dict", "keys": ["w"], "values": [["array", 0]]}],
        "arrays": [["w", str(array.dtype), array.shape, "numpy"]],
        "table": {"files": [], "chunks": []},
        "more_tables": tables,
    }
    (folder / "manifest.json").write_bytes(
        files.frame(head | {"metrics": {}, "data_size": 0}, body)
    )


SHARDS = [[((0, 0), (4, 2)), ((2, 2), (2, 3))], [], [((0, 2), (2, 3))]]


@ignoring("unclaimed-values")
def test_an_array_sharded_over_ranks_needs_no_new_format(path, tmp_path):
    array = np.arange(20.0).reshape(4, 5)
    write_sharded(path, array, SHARDS)
    assert_same(keepstep.load(path)["w"], array)
    for live in (np.zeros((4, 5)), np.zeros((5, 4)).T):
        keepstep.Checkpoint(w=live).restore(path)
        assert_same(live, array)
    carrying = keepstep.Checkpoint()
    carrying.restore(path)
    assert_same(keepstep.load(carrying.write(tmp_path / "joined"))["w"], array)

    files.flip(next(path.glob("chunks-*-2.json")), 9)
    with pytest.raises(keepstep.CorruptError, match="chunk table"):
        keepstep.load(path)


def test_shards_that_overlap_are_refused_though_their_sizes_add_up(path):
    write_sharded(path, np.ones((4, 5)), [SHARDS[0], [((1, 2), (2, 3))]])
    with pytest.raises(keepstep.CorruptError, match="do not make up its shape"):
        keepstep.load(path)


spans = st.tuples(st.integers(0, 2), st.integers(1, 3)).map(lambda s: (s[0], min(s[1], 3 - s[0])))


@given(st.lists(st.tuples(spans, spans), min_size=1, max_size=4))
def test_boxes_tile_exactly_when_each_element_is_in_one(pairs):
    parts = [Box((rows[0], columns[0]), (rows[1], columns[1])) for rows, columns in pairs]
    counts = np.zeros((3, 3), int)
    for box in parts:
        counts[boxes.slices(box)] += 1
    parts += [Box((int(r), int(c)), (1, 1)) for r, c in zip(*np.nonzero(counts == 0), strict=True)]
    assert boxes.tile(parts, (3, 3)) == (counts.max() == 1)


def setting(*route):
    def change(head, body):
        holder = body
        for key in route[:-2]:
            holder = holder[key]
        holder[route[-2]] = route[-1]

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (setting("table", "files", 0, "name", "../secret"), "no checkpoint can hold"),
        (setting("table", "files", 0, "name", "/etc/passwd"), "no checkpoint can hold"),
        (setting("arrays", 0, 2, [2**40]), "do not make up its shape"),
        (setting("arrays", 0, 2, [2**62, 2**62, 0]), "no array can have"),
        (setting("arrays", 0, 1, "object"), "unknown dtype"),
        (setting("table", "chunks", 0, 2, 0), "out of place"),
        (setting("nodes", 0, "values", [["node", -1]]), "node -1"),
        (setting("nodes", 0, "keys", []), "not as many"),
        (setting("root", ["atom", "os.system", "ls"]), None),
    ],
)
def test_a_manifest_that_makes_no_sense_is_refused(path, change, message):
    keepstep.save(path, {"x": np.ones(2)})
    files.edit_manifest(path, change)
    with pytest.raises(keepstep.CorruptError, match=message):
        keepstep.load(path, like=0 if message is None else None)


def test_sizes_are_checked_against_the_file_before_anything_is_allocated(path):
    def inflate(_, body):
        count, size = 1 << 16, 16 << 20  # A terabyte.
        body["arrays"][0][1:3] = "uint8", [count, size]
        body["table"]["files"][0]["size"] = 4096 + count * size
        body["table"]["chunks"] = [
            [0, 0, 4096 + i * size, size, "", [[i, 0], [1, size]]] for i in range(count)
        ]

    keepstep.save(path, np.ones(2))
    files.edit_manifest(path, inflate)
    with keepstep.load_checkpoint(path) as reader:
        for read in (lambda: keepstep.load(path), lambda: reader.get_tensor("")):
            with pytest.raises(keepstep.CorruptError, match="has 4,112 bytes"):
                read()


def nested(depth, leaf):
    for make in itertools.islice(
        itertools.cycle([lambda x: [x], lambda x: {"k": x}, lambda x: (x,)]), depth
    ):
        leaf = make(leaf)
    return leaf


def test_nesting_works_to_its_limit_and_is_refused_beyond(path):
    def innermost(tree):
        while not isinstance(tree, int):
            tree = tree["k" if isinstance(tree, dict) else 0]
        return tree

    ckpt = keepstep.Checkpoint(x=nested(199, 0))
    ckpt.restore(keepstep.Checkpoint(x=nested(199, 7)).write(path)).assert_consumed()
    trees = ckpt.x, keepstep.load(path)["x"], keepstep.load(path, like={"x": nested(199, 0)})["x"]
    assert list(map(innermost, trees)) == [7] * 3
    with pytest.raises(keepstep.UnsupportedError, match="more than 200 deep"):
        keepstep.save(path, nested(201, 0))

    chain = [{"kind": "list", "values": [["node", i + 1]] * (i < 9999)} for i in range(10_000)]
    files.edit_manifest(path, setting("nodes", chain))
    with pytest.raises(keepstep.CorruptError, match="more than 200 deep"):
        keepstep.load(path)


def test_too_many_arrays_and_too_large_a_manifest_are_refused_both_ways(
    path, tmp_path, monkeypatch
):
    arrays, numbers = [np.ones(1) for _ in range(4)], list(range(999))
    for name, limit, tree in (("MAX_ARRAYS", 3, arrays), ("MAX_MANIFEST_BYTES", 2000, numbers)):
        keepstep.save(path, tree)
        with monkeypatch.context() as patch:
            patch.setattr(codec, name, limit)
            for act in (
                lambda t=tree: keepstep.save(tmp_path / "new", t),
                lambda: keepstep.load(path),
            ):
                with pytest.raises(keepstep.UnsupportedError, match=f"the limit is {limit:,}"):
                    act()
        assert os.listdir(tmp_path) == ["ckpt"]


def test_a_manifest_over_a_gibibyte_is_refused_without_being_read(path):
    keepstep.save(path, 1)
    head, size = files.manifest(path)["head"] | {"body_size": 1 << 40}, 1 << 40
    raw = json.dumps(head).encode()
    opening = b'{"format":"keepstep","head_checksum":"%s","head_size":%10d,"head":'
    start = opening % (xxhash.xxh3_128_hexdigest(raw).encode(), len(raw)) + raw + b',"body":'
    (path / "manifest.json").write_bytes(start)
    os.truncate(path / "manifest.json", len(start) + size + 1)
    with pytest.raises(keepstep.UnsupportedError, match="the limit is 1,073,741,824"):
        keepstep.load(path)


def test_every_bit_of_a_manifest_is_checked(path):
    sound = Path(keepstep.save(path, {"x": np.ones(1)}), "manifest.json").read_bytes()
    for offset, bit in itertools.product(range(len(sound)), range(8)):
        flipped = bytearray(sound)
        flipped[offset] ^= 1 << bit
        with pytest.raises(keepstep.CorruptError):
            codec.decode_manifest(bytes(flipped))
