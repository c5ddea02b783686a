import dataclasses
import enum
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path, PurePosixPath, PureWindowsPath

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import keepstep
from tests.conftest import torch
from tests.support import files
from tests.support.compare import assert_same, bits

text = st.text(st.characters(), max_size=4) | st.sampled_from(["/", "%", "[0]", "0", "", "\ud800"])
keys = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | text
    | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=2).map(tuple) | st.frozensets(inner, max_size=2),
    max_leaves=3,
)
dtypes = (
    hnp.boolean_dtypes() | hnp.integer_dtypes() | hnp.unsigned_integer_dtypes()
    | hnp.floating_dtypes() | hnp.complex_number_dtypes() | hnp.byte_string_dtypes(max_len=3)
    | hnp.unicode_string_dtypes(max_len=3) | hnp.datetime64_dtypes()
)  # fmt: skip
shapes = hnp.array_shapes(min_dims=0, min_side=0, max_side=3)
arrays = hnp.arrays(dtypes, shapes) | hnp.arrays(dtypes, shapes).map(np.transpose)
tensors = hnp.arrays(st.sampled_from(["f4", "f2", "i8", "?"]), shapes).map(
    torch.tensor if torch else np.array
)
values = keys | st.floats() | st.complex_numbers() | st.sets(keys, max_size=3) | arrays


def trees(leaves):
    return st.recursive(
        leaves,
        lambda inner: (
            st.lists(inner, max_size=4)
            | st.lists(inner, max_size=3).map(tuple)
            | st.lists(inner, max_size=3).map(deque)
            | st.dictionaries(keys, inner, max_size=4)
            | st.dictionaries(text, inner, max_size=3).map(OrderedDict)
        ),
        max_leaves=12,
    )


def scrambled(tree):
    """A tree of the same structure in which no value is left as it was."""
    if isinstance(tree, np.ndarray):
        return np.frombuffer(bytearray(b"\1\0\0\0" * tree.nbytes), tree.dtype, tree.size).reshape(
            tree.shape
        )
    if torch and isinstance(tree, torch.Tensor):
        return (tree == 0).to(tree.dtype)
    if isinstance(tree, dict):
        return type(tree)((key, scrambled(item)) for key, item in tree.items())
    if isinstance(tree, list | tuple | deque):
        return type(tree)(map(scrambled, tree))
    return {"scrambled"} if isinstance(tree, set) else "scrambled"


@settings(max_examples=200)
@given(tree=trees(values))
def test_any_tree_loads_as_it_was_saved(tmp_path, tree):
    before = bits(tree)
    loaded = keepstep.load(keepstep.save(tmp_path / "ckpt", tree))
    assert bits(loaded) == before == bits(tree)


@settings(max_examples=200)
@given(tree=trees(values | tensors), blocking=st.booleans())
def test_any_tree_restores_over_other_values_and_into_none(tmp_path, tree, blocking):
    path = keepstep.Checkpoint(tree=tree).write(tmp_path / "ckpt", blocking=blocking)
    for live in (scrambled(tree), None):
        ckpt = keepstep.Checkpoint(tree=live)
        ckpt.restore(path).assert_consumed()
        assert_same(ckpt.tree, tree)


def test_keys_stay_distinct_and_keep_their_types(path):
    names = [0, "0", "a/b", "a.b", "", "a%2Fb", "[0]", "['']", None, "None", (0,), 0.5, b"a"]
    tree = {key: np.full(2, i) for i, key in enumerate(names)} | {"a": {"b": np.full(2, -1)}}
    keepstep.save(path, tree)
    assert_same(keepstep.load(path), tree)

    live = dict(reversed(scrambled(tree).items()))
    keepstep.Checkpoint(live).restore(path).assert_consumed()
    assert_same({key: live[key] for key in tree}, tree)
    with keepstep.load_checkpoint(path) as reader:
        assert reader.keys()[:7] == ["[0]", "0", "a%2Fb", "a.b", "['']", "a%252Fb", "%5B0]"]
        assert [reader.get_tensor(key)[0] for key in reader.keys()] == [*range(13), -1]  # noqa: SIM118


def test_keys_that_cannot_be_told_apart_are_refused(path):
    with pytest.raises(keepstep.UnsupportedError, match="'d'.*cannot be told apart"):
        keepstep.save(path, {"d": {float("nan"): 1, float("nan"): 2}})


def test_numbers_keep_every_bit(path):
    payload = np.array(0x7FF8_0000_DEAD_BEEF, np.uint64).view(np.float64).item()
    tree = [2**63, -(2**63) - 1, 10**5000, float("inf"), -0.0, payload, 1.0, True, 5e-324, {}]
    tree += [np.float32(0.1), np.uint64(2**64 - 1), np.bool_(True), ml_dtypes.bfloat16(1.5)]
    assert_same(keepstep.load(keepstep.save(path, tree)), tree)


ML_DTYPES = [name for name in dir(ml_dtypes) if name.startswith(("bfloat", "float", "int", "uint"))]


@pytest.mark.parametrize("name", ML_DTYPES)
def test_small_numpy_dtypes_keep_their_bits(path, name):
    array = np.arange(4, dtype=np.uint8).view(getattr(ml_dtypes, name))
    assert_same(keepstep.load(keepstep.save(path, array)), array)


def test_containers_keep_their_type(path):
    tree = {
        "counter": Counter(a=2),
        "default": defaultdict(list, a=[1]),
        "deque": deque([1, 2], maxlen=3),
        "paths": [Path("a/b"), PurePosixPath("/c"), PureWindowsPath("C:\\d")],
        "bytes": bytearray(b"\0\xff"),
        "dtype": np.dtype("float16"),
    }
    loaded = keepstep.load(keepstep.save(path, tree))
    assert_same(loaded, tree)
    assert (loaded["default"].default_factory, loaded["deque"].maxlen) == (list, 3)


class Phase(enum.Enum):
    WARM = "w"
    MAIN = "m"


class Perm(enum.IntFlag):
    R = 1
    W = 2


Pair = namedtuple("Pair", "x n")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: np.ndarray
    n: int


@dataclasses.dataclass
class Config:
    pair: Pair
    phase: Phase
    by_phase: dict
    perm: Perm


def config(n):
    phase = [Phase.WARM, Phase.MAIN][n]
    return Config(Pair(np.full(2, n), n), phase, {Phase.MAIN: np.full(1, n)}, Perm(1 + 2 * n))


def test_users_classes_load_as_plain_data_or_as_like(path):
    keepstep.save(path, config(1))
    plain = {"pair": {"x": np.full(2, 1), "n": 1}, "phase": "m", "by_phase": {"m": np.full(1, 1)}}
    assert_same(keepstep.load(path), plain | {"perm": 3})

    like = config(0)
    assert_same(keepstep.load(path, like=like), config(1))
    assert_same(like, config(0))


def test_an_immutable_container_is_replaced_and_its_arrays_filled(path):
    keepstep.Checkpoint(state=Frozen(np.ones(2), 5)).write(path)
    old = Frozen(np.zeros(2), 0)
    ckpt = keepstep.Checkpoint(state=old)
    ckpt.restore(path)
    assert (type(ckpt.state), ckpt.state.n, old.n) == (Frozen, 5, 0)
    assert ckpt.state.x is old.x
    assert old.x.tolist() == [1, 1]


def test_an_enum_without_the_saved_member_is_a_mismatch(path):
    keepstep.Checkpoint(phase=Phase.MAIN).write(path)
    with pytest.raises(keepstep.MismatchError, match="no member called MAIN"):
        keepstep.Checkpoint(phase=enum.Enum("Phase", "WARM").WARM).restore(path)


def test_shared_objects_are_stored_once_and_cycles_survive(path):
    array, inner = np.arange(1000.0), []
    ring = (inner, 1)
    inner.append(ring)
    tree = {"a": array, "b": [array], "ring": ring}
    tree["self"] = tree
    loaded = keepstep.load(keepstep.save(path, tree))
    assert loaded["a"] is loaded["b"][0]
    assert loaded["self"] is loaded
    assert loaded["ring"][0][0] is loaded["ring"]
    assert files.manifest(path)["head"]["data_size"] == 8000

    live = {"a": np.zeros(1000), "b": [], "ring": None, "self": None}
    keepstep.Checkpoint(live).restore(path).assert_consumed()
    assert live["b"][0] is live["a"]
    assert live["self"] is live
    assert live["a"][-1] == 999


GENERATORS = {
    "python": (random.Random, lambda g: g.gauss(0, 1)),
    "pcg": (np.random.default_rng, lambda g: g.random(dtype=np.float32)),
    "philox": (lambda s: np.random.Generator(np.random.Philox(s)), lambda g: g.random()),
    "legacy": (np.random.RandomState, lambda g: g.normal()),
    "bits": (np.random.SFC64, lambda g: g.random_raw()),
}
if torch:
    GENERATORS["torch"] = torch.Generator().manual_seed, lambda g: torch.rand(1, generator=g).item()


@pytest.mark.parametrize("name", GENERATORS)
def test_generators_go_on_where_they_were(path, name):
    make, draw = GENERATORS[name]
    generator = make(1)
    draw(generator)
    keepstep.save(path, {"g": generator})
    expected = [draw(generator) for _ in range(3)]

    live = make(2)
    keepstep.Checkpoint(g=live).restore(path)
    assert [draw(live) for _ in range(3)] == expected
    loaded = keepstep.load(path, framework=None)["g"]
    assert [draw(loaded) for _ in range(3)] == expected


def test_the_global_generators_are_saved_without_being_moved(path):
    def draw():
        return random.random(), np.random.normal(), torch and torch.rand(1).item()

    draw()
    keepstep.Checkpoint(rng=keepstep.RandomState()).write(path)
    expected = draw()
    keepstep.Checkpoint(rng=keepstep.RandomState()).restore(path)
    assert draw() == expected


@pytest.mark.parametrize(
    ("value", "remedy"),
    [
        (object(), "register_adapter"),
        (object(), r"Attributes\(obj"),
        (lambda: 0, "code and not state.*state_dict"),
        (iter([]), "ResumableLoader"),
        (np.array([None]), "astype"),
        (np.zeros(1, [("x", "f4")]), "fields"),
        (np.ma.masked_array([1]), "mask"),
        ({object(): 1}, "register_adapter"),
        (random.SystemRandom(), "random.Random"),
        *([(torch.empty(1, device="meta"), "no values")] if torch else []),
    ],
)
def test_what_cannot_be_saved_is_refused_by_path_before_any_file_is_made(path, value, remedy):
    with pytest.raises(keepstep.UnsupportedError, match=f"'a/0'.*{remedy}"):
        keepstep.save(path, {"a": [value]})
    assert not path.exists()
