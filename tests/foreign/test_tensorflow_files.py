"""The bytes of TensorFlow's format, with real TensorFlow as the writer or the reader."""

import os
import struct
from pathlib import Path

import cramjam
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import keepstep
from keepstep.formats.foreign.tensorflow import coding, element_types, index_table, messages
from keepstep.storage.local import LocalStore
from tests.support import files
from tests.support.compare import assert_same
from tests.support.processes import run_python

TENSORFLOW = keepstep.CheckpointOptions("tensorflow")
VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
NUMERIC = [name for name in element_types.CODES if name not in ("string", "variant")]


def save_by_name(prefix, named, slices=None):
    names, values = zip(*named, strict=True)
    specs = slices or [""] * len(names)
    tf.raw_ops.SaveV2(
        prefix=str(prefix), tensor_names=names, shape_and_slices=specs, tensors=values
    )
    return str(prefix)


def assert_read_as_by_tensorflow(path):
    theirs = tf.train.load_checkpoint(str(path))
    with keepstep.load_checkpoint(path) as ours:
        ours.verify()
        assert ours.get_variable_to_shape_map() == theirs.get_variable_to_shape_map()
        for key in ours.keys():  # noqa: SIM118
            found, expected = ours.get_tensor(key), theirs.get_tensor(key)
            if isinstance(expected, bytes) or expected.dtype == object:
                assert type(found) is type(expected)
                assert np.array(found, object).tolist() == np.array(expected, object).tolist()
            else:
                assert_same(found, np.asarray(expected))


def of_every_dtype():
    values = np.arange(6).reshape(2, 3) % 2
    arrays = {name: values.astype(getattr(ml_dtypes, name, name)) for name in NUMERIC}
    arrays |= {"negative int4": np.array([-1, -8], ml_dtypes.int4), "none": np.zeros((2, 0), "f4")}
    return arrays | {"scalar": np.array(-0.0), "odd": np.array([np.nan, np.inf], "f4")}


def test_every_dtype_is_read_and_written(tmp_path):
    arrays = of_every_dtype()
    theirs = save_by_name(tmp_path / "theirs", [(k, tf.constant(v)) for k, v in arrays.items()])
    assert_same(sorted(keepstep.load(theirs).items()), sorted(arrays.items()))
    ours = keepstep.Saver(arrays).save(tmp_path / "ours", options=TENSORFLOW)
    for name, array in arrays.items():
        (read,) = tf.raw_ops.RestoreV2(
            prefix=ours,
            tensor_names=[name],
            shape_and_slices=[""],
            dtypes=[tf.as_dtype(array.dtype)],
        )
        assert_same(np.asarray(read.numpy()), array)


def test_strings_and_quantized_numbers_are_read(path):
    strings = {"one": b"a\0", "grid": [[b"", "é".encode()], [b"\xff" * 300, b"\0"]], "no": []}
    assert_read_as_by_tensorflow(
        save_by_name(path, [(k, tf.constant(v, tf.string)) for k, v in strings.items()])
    )
    assert keepstep.load(path) == strings
    save_by_name(path, [("q", tf.constant([-3, 7], tf.qint8))])
    assert_same(keepstep.load(path), {"q": np.array([-3, 7], "int8")})


def test_slices_along_several_axes_make_one_array(path):
    grid = np.arange(70 * 9000, dtype="f4").reshape(70, 9000)
    parts = {
        "64,6:-": grid[64:],
        "0,64:8192,808": grid[:64, 8192:],
        "0,64:0,8192": grid[:64, :8192],
    }
    save_by_name(path, [("grid", part) for part in parts.values()], [f"70 9000 {s}" for s in parts])
    assert_read_as_by_tensorflow(path)
    live = torch.zeros(9000, 70).T
    keepstep.Saver({"grid": live}).restore(path)
    assert_same(live.numpy(), grid)


def test_tensors_that_a_policy_cut_over_several_shards_restore(path):
    saved = {"a": np.random.rand(30, 7), "b": np.random.rand(100).astype("f4")}
    policy = tf.train.experimental.MaxShardSizePolicy(500)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    tf.train.Checkpoint(**{k: tf.Variable(v) for k, v in saved.items()}).write(str(path), options)
    assert len(list(path.parent.glob("*.data-*"))) > 3
    assert_read_as_by_tensorflow(path)
    ckpt = keepstep.Checkpoint(**{key: np.zeros_like(value) for key, value in saved.items()})
    ckpt.restore(path).assert_consumed()
    assert_same(vars(ckpt), saved)


def test_an_array_of_many_chunks_and_an_index_of_many_blocks(tmp_path):
    arrays = {f"{i:04}/{'é' * 150}": np.array(i) for i in range(1200)}
    arrays["large"] = np.random.rand(3, 1 << 20)
    theirs = save_by_name(tmp_path / "theirs", arrays.items())
    ours = keepstep.Saver(arrays).save(tmp_path / "ours", options=TENSORFLOW)
    for path in (theirs, ours):
        assert os.path.getsize(f"{path}.index") > 300_000
        assert_read_as_by_tensorflow(path)
        live = {key: np.zeros_like(value) for key, value in arrays.items()}
        keepstep.Saver(live).restore(path)
        assert_same(live, arrays)


def records_of(prefix):
    file = LocalStore().open(f"{prefix}.index")
    try:
        return dict(index_table.read(file))
    finally:
        file.close()


def test_snappy_blocks_are_unpacked(path, monkeypatch):
    save_by_name(path, [(f"layer_{i}/kernel", np.full(2, i)) for i in range(50)])
    plain, append_to = os.path.getsize(f"{path}.index"), index_table.Block.append_to

    def packed(block, out):
        append_to(block, raw := bytearray())
        stored = bytes(cramjam.snappy.compress_raw(bytes(raw[:-5]))) + b"\1"
        handle = coding.varint(len(out)) + coding.varint(len(stored) - 1)
        out += stored + coding.seal(coding.crc(stored))
        return handle

    monkeypatch.setattr(index_table.Block, "append_to", packed)
    Path(f"{path}.index").write_bytes(index_table.encode(records_of(path).items()))
    assert os.path.getsize(f"{path}.index") < plain
    assert_read_as_by_tensorflow(path)


def test_big_endian_numbers_are_swapped(path):
    records, data = (
        records_of(save_by_name(path, [("w", np.zeros(2, "f4"))])),
        struct.pack(">2f", 1.5, -2),
    )
    header, entry = (
        messages.Header.FromString(records[b""]),
        messages.Entry.FromString(records[b"w"]),
    )
    header.big_endian, entry.crc = 1, coding.mask(coding.crc(data))
    changed = {b"": header.SerializeToString(), b"w": entry.SerializeToString()}
    Path(f"{path}.index").write_bytes(index_table.encode(changed.items()))
    Path(f"{path}.data-00000-of-00001").write_bytes(data)
    assert_read_as_by_tensorflow(path)
    assert keepstep.load(path)["w"].tolist() == [1.5, -2]


@settings(max_examples=15)
@given(
    st.lists(
        st.text(st.sampled_from("a./S%é 1[]"), min_size=1, max_size=4), min_size=1, unique=True
    )
)
def test_any_names_survive_in_both_directions(tmp_path_factory, names):
    def tree(offset):
        return {name: {name: tf.Variable(float(i + offset))} for i, name in enumerate(names)}

    folder, values = tmp_path_factory.mktemp("names"), list(map(float, range(len(names))))
    theirs = tf.train.Checkpoint(tree=tree(0)).write(str(folder / "theirs"))
    ours = keepstep.Checkpoint(tree=tree(0)).write(folder / "ours", options=TENSORFLOW)
    assert {*dict(tf.train.list_variables(ours))} == {*dict(tf.train.list_variables(theirs))}
    for library, path in ((keepstep, theirs), (tf.train, ours)):
        library.Checkpoint(tree=(live := tree(99))).restore(path).assert_consumed()
        assert [float(live[name][name]) for name in names] == values


def test_load_follows_ties_cycles_and_slots(path):
    module, adam = tf.Module(), tf.compat.v1.train.AdamOptimizer()
    module.deep, module.child = [tf.Variable([1.0])], tf.Module()
    module.tied, module.child.parent = module.deep[0], module
    adam.apply_gradients([(tf.constant([2.0]), module.tied)])
    loaded = keepstep.load(tf.train.Checkpoint(m=module, adam=adam).write(str(path)))
    assert loaded["m"]["tied"] is loaded["m"]["deep"][0]
    assert loaded["m"]["child"]["parent"] is loaded["m"]
    assert_same(loaded["adam"]["state"]["m/deep/0"]["v"], adam.get_slot(module.tied, "v").numpy())


@pytest.fixture
def small(path):
    return tf.train.Checkpoint(w=tf.Variable([1.0, 2.0]), s=tf.Variable(["ab"])).write(str(path))


def test_no_flipped_bit_gives_a_wrong_value(small):
    expected, caught = keepstep.load(small), 0
    for file in Path(small).parent.iterdir():
        for offset in range(file.stat().st_size):
            files.flip(file, offset, offset % 8)
            try:
                assert_same(keepstep.load(small), expected)  # The footer's padding has no checksum.
                assert file.suffix == ".index"
                assert file.stat().st_size - 48 < offset
            except keepstep.CorruptError as error:
                caught += file.name in str(error)
            files.flip(file, offset, offset % 8)
    assert caught > 300
    assert not files.held_under(Path(small).parent)


def test_without_the_data_the_index_still_lists_and_a_restore_names_the_file(small):
    shapes = tf.train.load_checkpoint(small).get_variable_to_shape_map()
    os.remove(f"{small}.data-00000-of-00001")
    with keepstep.load_checkpoint(small) as reader:
        assert reader.get_variable_to_shape_map() == shapes
        for read in (
            lambda: reader.get_tensor(f"w{VALUE}"),
            lambda: keepstep.Checkpoint().restore(small),
        ):
            with pytest.raises(
                keepstep.CorruptError, match="data-00000-of-00001 is damaged: it is missing"
            ):
                read()


def test_the_single_file_format_of_old_is_named(path):
    tf.raw_ops.Save(filename=str(path), tensor_names=["w"], data=[tf.ones(2)])
    with pytest.raises(keepstep.UnsupportedError, match="single-file V1 format"):
        keepstep.load_checkpoint(path)


def test_a_pytorch_run_survives_the_format_whole(path):
    def run():
        model = torch.nn.Linear(2, 2)
        adam = torch.optim.Adam(model.parameters(), np.random.rand())
        model(torch.randn(2)).sum().backward()
        adam.step()
        return keepstep.Checkpoint(
            model=model, adam=adam, rng=keepstep.RandomState(), step=0, tag=""
        )

    old, new = run(), run()
    old.step, old.tag = 7, "é"
    old.write(path, options=TENSORFLOW, metadata={"a": (1,)}, blocking=False)
    draw = torch.rand(1)
    new.restore(path).assert_consumed()
    assert_same((new.adam.state_dict(), new.step, new.tag), (old.adam.state_dict(), 7, "é"))
    assert_same(torch.rand(1), draw)
    with keepstep.load_checkpoint(path) as reader:
        assert (reader.format, reader.metadata) == ("tensorflow", {"a": (1,)})
    assert tf.train.load_variable(str(path), f"step{VALUE}") == 7


@pytest.mark.slow
def test_tensorflow_is_not_needed_and_a_missing_extra_is_named(small):
    script = """
        import sys
        sys.modules["tensorflow"] = sys.modules["cramjam"] = None
        import keepstep
        try:
            keepstep.load(sys.argv[1])
        except keepstep.UnsupportedError as error:
            print(error)
        del sys.modules["cramjam"]
        print(keepstep.load(sys.argv[1])["w"], "torch" in sys.modules)
    """
    first, second = run_python(script, small).stdout.splitlines()
    assert "pip install 'keepstep[formats]'" in first
    assert second == "[1. 2.] False"
