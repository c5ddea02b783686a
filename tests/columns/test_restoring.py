"""Long sequences come back from columns with their types, values and sharing."""

import tracemalloc
from collections import deque, namedtuple

import numpy as np
import pytest
import torch

import keepstep
from keepstep import Attributes, Checkpoint
from tests.columns.buffers import (
    LENGTH,
    RECORDS,
    Agent,
    Plain,
    Record,
    Step,
    assert_alike,
    described,
    has_columns,
    transitions,
    without_columns,
    write,
)
from tests.support import files
from tests.support.compare import assert_same
from tests.support.warns import warns

ARRAYS = {
    "numpy": np.copy,
    "views": lambda row: row,
    "0-d": lambda row: np.array(row[0]),
    "torch": torch.tensor,
    "lent": lambda row: torch.from_numpy(row.copy()).unsqueeze(0),
    "bfloat16": lambda row: torch.tensor(row, dtype=torch.bfloat16),
}


def restore(path, rules=None, **named):
    ckpt = Checkpoint(**named)
    ckpt.restore(path, **rules or {}).assert_consumed()
    return ckpt


def stored_arrays(path):
    return len(files.manifest(path)["body"]["arrays"])


@pytest.mark.parametrize("length", [0, 3, LENGTH, LENGTH + 50])
@pytest.mark.parametrize("record", RECORDS)
def test_each_kind_of_record_goes_into_a_buffer_of_any_length(path, record, length):
    saved = Agent(deque(transitions(record=RECORDS[record]), 2000))
    live = Agent(replay := deque(transitions(length, 1, RECORDS[record]), 2000))
    write(path, agent=Attributes(saved))
    restore(path, agent=Attributes(live))
    assert live.replay is replay
    assert_alike(live, saved)
    assert stored_arrays(path) < 30


@pytest.mark.parametrize("length", [0, 3, LENGTH])
@pytest.mark.parametrize("array", ARRAYS)
def test_arrays_are_writable_and_independent(path, array, length):
    saved = transitions(array=ARRAYS[array])
    live = restore(write(path, it=saved), it=transitions(length, 1, array=ARRAYS[array])).it
    assert_alike(live, saved)
    assert stored_arrays(path) < 30
    live[1].obs[...] = saved[1].obs[...] = 7
    assert_alike(live, saved)
    assert (live[0].next_obs == 7).all()


def test_each_kind_of_value_keeps_its_type_and_bits(path):
    values = [None, True, 1, -1.5, -0.0, float("nan"), 2**63, -(2**63), "", "é\udcff", b"\0", 1j]
    values += [np.float16(1), np.float64(1), np.uint8(3), np.bool_(0), np.complex64(1j), (), [1]]
    saved = [(at, values[at % len(values)], str(at), at * 2**40) for at in range(LENGTH)]
    assert_alike(restore(write(path, it=saved), it=[]).it, saved)


@pytest.mark.parametrize("length", [0, LENGTH])
@pytest.mark.parametrize("array", [np.copy, torch.tensor])
def test_the_current_observation_is_still_the_last_next_one(path, array, length):
    saved, live = transitions(array=array), transitions(length, 1, array=array)
    obs = live[10].obs if live else array(np.zeros(4, "f4"))
    ckpt = restore(write(path, it=saved, obs=saved[-1].next_obs), it=live, obs=obs)
    assert ckpt.obs is obs is live[-1].next_obs
    assert_alike(live, saved)


@pytest.mark.parametrize("live", [0, 1, 50])
def test_a_few_long_episodes_are_columns_and_the_last_is_still_the_current_one(path, live):
    def played(count, seed):
        episodes = [transitions(200 + 3 * at, seed + at) for at in range(count)]
        return {"episodes": episodes, "current": episodes[-1] if episodes else []}

    write(path, it=played(45, 0))
    assert stored_arrays(path) < 500
    assert_alike(restore(path, it=played(live, 99)).it, played(45, 0))


def test_two_buffers_share_their_records(path):
    saved = transitions(3000, record=Record)
    ckpt = restore(write(path, all=saved, recent=saved[-1000:]), all=[], recent=[])
    assert_alike([ckpt.all, ckpt.recent], [saved, saved[-1000:]])


def test_a_record_may_contain_itself_and_its_sequence(path):
    saved = transitions(record=RECORDS["dict"])
    saved[3]["info"], saved[4]["info"] = saved[3], saved
    assert_alike(restore(write(path, it=saved), it=[]).it, saved)


def test_live_records_and_arrays_are_filled_in_place(path):
    saved, live = transitions(record=Record), transitions(seed=1, record=Record)
    record, obs = live[8], live[8].obs
    restore(write(path, it=saved), it=live)
    assert live[8] is record
    assert record.obs is obs
    assert_alike(live, saved)


def test_live_records_that_share_by_chance_are_separated(path):
    saved = transitions(record=Record)
    live = transitions(1, 1, Record) * LENGTH
    assert_alike(restore(write(path, it=saved), it=live).it, saved)


def test_a_live_record_of_a_rare_layout_is_replaced(path):
    saved, live = transitions(), transitions(7, 1)[6:]
    live[0].info["last_obs"] = np.ones(4)
    assert_alike(restore(write(path, it=saved), it=live).it, saved)


@pytest.mark.parametrize("length", [3, LENGTH])
def test_a_live_dict_gets_the_keys_that_only_the_saved_one_has(path, length):
    saved = [{"obs": np.ones(2), "goal": np.ones(1)} for _ in range(length)]
    live = restore(Checkpoint(it=saved).write(path), it=[{"obs": np.zeros(2)}]).it
    assert_alike(live, saved)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
class TestViews:
    def test_those_that_have_stayed_are_filled(self, path, wrap):
        saved, live = np.random.rand(LENGTH + 1, 2), np.zeros((LENGTH + 1, 2))
        restore(write(path, it=list(wrap(saved))[1:]), it=list(wrap(live))[1:])
        assert_same(live[1:], saved[1:])
        assert not live[0].any()

    def test_samples_of_data_are_replaced(self, path, wrap):
        data = np.random.rand(LENGTH + 1, 2)
        before, saved = data.copy(), list(wrap(data + 1))
        live = list(wrap(data))
        live[1:] = live[:0:-1]  # The first view has kept its position by chance.
        assert_alike(restore(write(path, it=saved), it=live).it, saved)
        assert_same(data, before)

    def test_those_of_a_tracked_array_stay_views_of_it(self, path, wrap):
        saved, live = wrap(np.random.rand(LENGTH, 2)), wrap(np.zeros((LENGTH, 2)))
        Checkpoint(it=list(saved), base=saved).write(path)
        ckpt = restore(path, it=list(live), base=live)
        live[5] += 1
        assert_same(ckpt.it[5], saved[5] + 1)

    @pytest.mark.filterwarnings("ignore:.*mapped-file-unchanged")
    def test_a_mapped_file_is_not_written_to(self, tmp_path, path, wrap):
        data = np.memmap(tmp_path / "data", float, "w+", shape=(LENGTH, 2))
        saved = list(wrap(np.random.rand(LENGTH, 2)))
        assert_alike(restore(write(path, it=saved), it=list(wrap(np.asarray(data)))).it, saved)
        assert not data.any()


def test_a_list_of_a_models_arrays_is_filled_wherever_they_lie(path):
    def weights(offset):
        flat = torch.rand(LENGTH + 1, 2)
        model = torch.nn.ParameterList(flat[offset : offset + LENGTH].unbind())
        return model, [param.detach() for param in model]

    (old, saved), (new, live) = weights(0), weights(1)
    restore(write(path, it=saved), it=live)
    assert_same(list(new), list(old))


def test_tensors_of_two_shapes_in_one_memory_stay_there(path):
    def pairs():
        return [(one := torch.rand(4), one.view(2, 2)) for _ in range(LENGTH)]

    live = restore(Checkpoint(it=pairs()).write(path), it=pairs()).it
    assert all(flat.data_ptr() == square.data_ptr() for flat, square in live)


def test_a_state_dict_may_hold_a_buffer(path):
    class Replay:
        def __init__(self, items):
            self.items = deque(items, 5000)

        def state_dict(self):
            return {"items": self.items}

        def load_state_dict(self, state):
            self.items = state["items"]

    saved = Replay(transitions(array=torch.tensor))
    for length in (0, 20):
        live = Replay(transitions(length, 1, array=torch.tensor))
        assert_alike(restore(write(path, it=saved), it=live).it.items, saved.items)


def test_plain_objects_keep_what_is_excluded(path):
    saved, live = Agent(transitions(record=Plain)), Agent(transitions(seed=1, record=Plain))
    live.replay[3].info = kept = object()
    write(path, it=Attributes(saved, exclude=["replay/*/info"]))
    restore(path, it=Attributes(live, exclude=["replay/*/info"]))
    assert live.replay[3].info is kept
    assert_same([one.obs for one in live.replay], [one.obs for one in saved.replay])


@pytest.mark.parametrize(
    ("live", "message"),
    [
        (lambda: deque(transitions(5), 100), "maxlen 100, saved 1200"),
        (lambda: transitions(5, array=lambda row: row[:3].copy()), r"it/0/obs: live float32\[3\]"),
        (lambda: [namedtuple("Step", "obs")(np.ones(4, "f4"))], "it/0/action: was saved"),
        (lambda: np.ones(3), r"live float64\[3\], saved list"),
    ],
    ids=["maxlen", "shape", "field", "kind"],
)
def test_a_mismatch_changes_nothing(path, live, message):
    write(path, step=5, it=transitions())
    ckpt = Checkpoint(step=0, it=live())
    before = described(ckpt.it)
    with pytest.raises(keepstep.MismatchError, match=message):
        ckpt.restore(path)
    assert (ckpt.step, described(ckpt.it)) == (0, before)


def test_a_mismatch_elsewhere_leaves_the_buffer_alone(path):
    write(path, it=transitions(record=Record), last=np.ones(2))
    live = transitions(seed=1, record=Record)
    before = described(live)
    with pytest.raises(keepstep.MismatchError, match="last"):
        restore(path, it=live, last=np.ones(3))
    assert described(live) == before


def test_keep_live_applies_to_a_buffer_or_to_one_field(path):
    saved, live = transitions(), transitions(seed=1)
    write(path, it=saved, step=5)
    assert restore(path, {"keep_live": "it"}, it=live, step=0).step == 5
    assert_alike(live, transitions(seed=1))
    expected = [one._replace(reward=own.reward) for one, own in zip(saved, live, strict=True)]
    assert_alike(restore(path, {"keep_live": "it/*/reward"}, it=live, step=0).it, expected)


def test_rename_transform_and_cast_apply_to_items(path):
    saved = [(np.full(2, at, "f4"), at) for at in range(LENGTH)]
    write(path, it=saved)
    assert_alike(restore(path, {"rename": {"new": "it"}}, new=[]).new, saved)
    status = (ckpt := Checkpoint(one=None)).restore(path, rename={"one": "it/7"})
    status.close()
    assert_alike(ckpt.one, saved[7])
    doubled = restore(path, {"transform": lambda path, array, slot: array * 2}, it=[]).it
    assert_alike(doubled, [(array * 2, at) for array, at in saved])
    wide = restore(path, {"cast": True}, it=[(np.zeros(2), 0) for _ in saved]).it
    assert_alike(wide, [(array.astype(float), at) for array, at in saved])


@pytest.mark.parametrize("format", ["keepstep", "tensorflow"])
def test_a_pending_buffer_is_carried_into_later_saves_and_delivered(tmp_path, path, format):
    saved = [[np.full(2, at, "f4"), np.array(at)] for at in range(LENGTH)]
    ckpt = Checkpoint(new=np.ones(1))
    status = ckpt.restore(write(path, it=saved, new=np.ones(1)))
    assert status.pending == ["it"]
    with warns("unclaimed-values"):
        later = ckpt.write(tmp_path / "later", options=keepstep.CheckpointOptions(format))
    assert_same(keepstep.load(later, select="it/9/0"), saved[9][0])
    ckpt.it = []
    status.assert_consumed()
    assert_alike(ckpt.it, saved)


class TestLoad:
    def test_gives_what_it_would_without_columns(self, tmp_path, path):
        saved = deque(transitions(array=torch.tensor), 2000)
        write(path, it=saved)
        with without_columns():
            plain = keepstep.save(tmp_path / "plain", {"it": saved})
        for framework in ("numpy", "torch", None):
            found, expected = (keepstep.load(p, framework=framework) for p in (path, plain))
            assert_alike(found, expected)

    @pytest.mark.parametrize("length", [0, 2])
    def test_like(self, path, length):
        saved, like = transitions(), transitions(length, 1)
        write(path, it=saved)
        assert_alike(keepstep.load(path, like={"it": like}), {"it": saved})
        assert_alike(keepstep.load(path, like=like, select="it"), saved)
        assert_alike(like, transitions(length, 1))

    def test_select_one_item(self, path):
        write(path, it=(saved := transitions()))
        assert_alike(keepstep.load(path, select="it/6"), saved[6]._asdict())
        assert_alike(keepstep.load(path, select="it/8", like=transitions(1)[0]), saved[8])
        with keepstep.load_checkpoint(path) as reader:
            for at in (0, 700):
                assert_same(reader.get_tensor(f"it/{at}/next_obs"), saved[at].next_obs)
            assert len(reader.get_tensor("it/*/obs")) == LENGTH
        for absent in ("it/1200", "it/06", "it/6/other", f"it/{'9' * 5000}"):
            with pytest.raises(keepstep.NotFoundError):
                keepstep.load(path, select=absent)


@pytest.mark.parametrize(
    "value",
    [
        lambda: transitions(999),
        lambda: list(range(LENGTH)),
        lambda: [np.ones(1024, "f4") for _ in range(LENGTH)],
        lambda: [torch.ones(1, requires_grad=True) for _ in range(LENGTH)],
    ],
    ids=["short", "numbers", "large arrays", "weights"],
)
def test_other_sequences_keep_the_first_version(path, value):
    assert not has_columns(keepstep.save(path, {"it": value()}))


def test_a_value_that_cannot_be_saved_is_named_by_its_path(path):
    saved = transitions()
    saved[501] = saved[501]._replace(info={"lock": object()})
    with pytest.raises(keepstep.UnsupportedError, match="it/501/info/lock"):
        write(path, it=saved)


def test_memory_and_size_for_each_transition(path):
    count, live = 30_000, []
    saved = [Step(*one[:5], None) for one in transitions(count)]
    tracemalloc.start()
    try:
        write(path, it=saved)
        saving = tracemalloc.get_traced_memory()[1]
        tracemalloc.reset_peak()
        restore(path, it=live)
        restoring = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # An entry in the manifest for each array and record would take about 4,000 bytes.
    assert max(saving, restoring) < 800 * count
    assert sum(file.stat().st_size for file in path.iterdir()) < 45 * count
