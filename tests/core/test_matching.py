import copy
import dataclasses
import pickle
from collections import deque, namedtuple

import numpy as np
import pytest
import torch

import keepstep
from keepstep import Checkpoint
from tests.support.compare import assert_same
from tests.support.models import Net, weights
from tests.support.warns import warns


def restored(path, saved, live, **rules):
    Checkpoint(x=saved).write(path)
    ckpt = Checkpoint(x=live)
    ckpt.restore(path, **rules)
    return ckpt.x


def test_a_wrong_name_shows_both_sets_of_names_even_when_partial(path):
    Checkpoint(model=Net(), step=1).write(path)
    for partial in (False, True):
        with pytest.raises(keepstep.MismatchError) as caught:
            Checkpoint(net=Net(), step=0).restore(path, partial=partial)
        assert "Live names: net, step. Saved names: model, step." in str(caught.value)
        assert "rename={'net': 'model'} would match them all" in str(caught.value)


def test_a_new_top_level_object_is_fine_when_nothing_saved_is_left_over(path):
    Checkpoint(model=Net()).write(path)
    status = Checkpoint(model=Net(), ema=Net()).restore(path, partial=True)
    assert status.missing == ["ema/a/weight", "ema/a/bias", "ema/b/weight", "ema/b/bias"]


def test_one_error_lists_every_problem_and_nothing_changes(path):
    saved = {f"w{i}": np.ones(3) for i in range(50)}
    Checkpoint(model=Net(), arrays=saved, step=9, log=[1]).write(path)
    live = {f"w{i}": np.zeros(3) for i in range(50)}
    live |= {"w30": np.zeros(4), "w40": np.zeros(3, "f4"), "new": np.zeros(1)}
    ckpt = Checkpoint(model=Net(), arrays=live, step=0, log=[])
    before = copy.deepcopy((weights(ckpt.model), live))
    with pytest.raises(keepstep.MismatchError) as caught:
        ckpt.restore(path)
    assert caught.value.problems == [
        ("arrays/w30", "live float64[4], saved float64[3]"),
        ("arrays/w40", "live float32[3], saved float64[3]"),
        ("arrays/new", "live float64[1], not saved"),
    ]
    assert all(hint in str(caught.value) for hint in (str(path), "cast=True", "partial=True"))
    assert_same((weights(ckpt.model), live), before)
    assert (ckpt.step, ckpt.log) == (0, [])


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        (np.ones(2), 0),
        ("text", np.ones(2)),
        ([np.ones(2)], np.ones(2)),
        (np.ones(2), Net()),
        (Net(), 3),
        (torch.optim.SGD(Net().parameters()), {}),
        (np.random.default_rng(), np.random.Generator(np.random.Philox())),
        (np.random.default_rng(), torch.Generator()),
        (deque(range(5)), deque(maxlen=2)),
    ],
)
def test_a_value_of_another_kind_is_a_mismatch(path, saved, live):
    with pytest.raises(keepstep.MismatchError, match="x: live .*, saved"):
        restored(path, saved, live, partial=True)


def test_a_list_of_data_takes_the_saved_length_and_keeps_what_both_have(path):
    first = torch.zeros(2)
    live = [first]
    saved = [torch.ones(2), torch.full((3,), 2.0), 7]
    assert restored(path, saved, live) is live
    assert live[0] is first
    assert_same(live, saved)
    assert_same(restored(path, saved[:1], live), saved[:1])


def test_a_list_of_weights_is_matched_by_position(path):
    def params(count):
        return [torch.nn.Parameter(torch.rand(2)) for _ in range(count)]

    with pytest.raises(keepstep.MismatchError, match="x/2"):
        restored(path, params(2), params(3))
    assert len(restored(path, params(3), params(2))) == 2


@pytest.mark.parametrize("live", [{}, None, []], ids=repr)
def test_an_empty_container_or_none_takes_saved_data(path, live):
    saved = {"loss": [0.5, 0.25], "best": np.ones(2), 3: (1, "a")}
    assert_same(restored(path, saved, live), saved)


def test_a_dict_without_arrays_takes_the_saved_contents_and_says_what_it_drops(path):
    losses = [9.0]
    live = {"loss": losses, "extra": 1}
    with warns("keys-removed", "x/extra"):
        restored(path, {"acc": [0.1], "loss": [1.0, 2.0]}, live)
    assert_same(live, {"acc": [0.1], "loss": [1.0, 2.0]})
    assert live["loss"] is losses


def test_a_value_that_was_none_is_none_again(path):
    assert restored(path, {"best": None}, {"best": torch.ones(2)}) == {"best": None}
    with pytest.raises(keepstep.MismatchError, match="x/a/weight"):
        restored(path, None, Net())


def test_a_number_and_a_0d_array_replace_each_other(path):
    assert_same(restored(path, torch.tensor(5), 0), torch.tensor(5))
    step = torch.tensor(0)
    assert restored(path, 5, step) is step
    assert step.item() == 5
    assert_same(restored(path, 0.1, np.zeros((), np.float32)), 0.1)
    assert_same(restored(path, 2**70, np.zeros((), np.int64)), 2**70)


def test_an_immutable_root_is_refused(path):
    keepstep.save(path, (np.ones(2), 5))
    array = np.zeros(2)
    with pytest.raises(keepstep.UnsupportedError, match="root tuple.*Give it a name"):
        Checkpoint((array, 0)).restore(path)
    assert array.tolist() == [0, 0]


def test_one_live_container_cannot_take_two_different_saved_ones(path):
    shared = []
    keepstep.save(path, {"a": [1], "b": [2]})
    with pytest.raises(keepstep.MismatchError, match="b: is tied to a"):
        Checkpoint(a=shared, b=shared).restore(path)
    assert restored(path, [[1], [1]], [shared, shared]) == [[1], [1]]


def test_a_list_of_data_gets_new_items_where_the_live_ones_are_one_object(path):
    shared = []
    assert restored(path, [[1], [2]], [shared, shared]) == [[1], [2]]


class Buffer:
    def __init__(self, size):
        self.data = torch.rand(size, 2)

    def state_dict(self):
        return {"data": self.data}

    def load_state_dict(self, state):
        self.data = state["data"]


def test_an_opaque_object_may_change_size(path):
    saved = Buffer(9)
    assert_same(restored(path, saved, Buffer(2)).data, saved.data)


class InPlace(Buffer):
    def load_state_dict(self, state):
        self.data.copy_(state["data"])


class Refuses(Buffer):
    def load_state_dict(self, state):
        raise KeyError("no")


def test_a_load_state_dict_that_raises_leaves_everything_unchanged(path):
    def build():
        return Checkpoint(model=Net(), first=InPlace(2), second=Refuses(2), step=np.random.rand())

    build().write(path)
    ckpt = build()
    before = weights(ckpt.model), ckpt.first.data.clone(), ckpt.step
    with pytest.raises(KeyError, match="keepstep was restoring 'second'"):
        ckpt.restore(path)
    assert_same((weights(ckpt.model), ckpt.first.data, ckpt.step), before)


def test_a_rollback_that_fails_names_what_has_changed(path):
    class Spoils(Buffer):
        def load_state_dict(self, state):
            self.data = torch.zeros(1)
            raise ValueError("half done")

    with pytest.raises(keepstep.PartialRestoreError, match="half done.*put back into x"):
        restored(path, Buffer(2), Spoils(2))


Transition = namedtuple("Transition", "state reward")


@dataclasses.dataclass
class Episode:
    frames: np.ndarray


class Replay:
    def __init__(self, items=()):
        self.items, self.rng, self.net = deque(items, 9), np.random.default_rng(), Net()

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


def test_an_opaque_state_keeps_its_types_and_the_objects_in_it(path):
    saved, live = Replay([Transition(torch.ones(2), 0.5)]), Replay()
    net = live.net
    restored(path, saved, live)
    assert_same(live.items, saved.items)
    assert live.rng.random() == saved.rng.random()
    assert live.net is net
    assert_same(weights(net), weights(saved.net))


def test_a_dataclass_comes_back_where_its_class_is_known(path, monkeypatch):
    saved = [Episode(np.ones(2)), Episode(np.ones(3))]
    assert_same(restored(path, saved, [Episode(np.zeros(2))]), saved)
    with warns("restored-as-data", "Episode"):
        assert_same(restored(path, saved, []), list(map(vars, saved)))
    monkeypatch.setattr("keepstep.graph.registry.classes", {})
    keepstep.register_adapter(Episode)
    assert_same(restored(path, saved, []), saved)


def test_registered_adapters_teach_new_types(path):
    class Meter:
        total = 0

    class Layer:
        def __init__(self, size, scale):
            self.w, self.scale = np.random.rand(size), scale

    class MeterAdapter(keepstep.StateAdapter):
        def get_state(self, obj):
            return obj.total

        def set_state(self, obj, state):
            obj.total = state

    class LayerAdapter(keepstep.ContainerAdapter):
        def children(self, obj):
            return dict(vars(obj))

        def update(self, obj, changes):
            vars(obj).update(changes)

    keepstep.register_adapter(Meter, MeterAdapter())
    keepstep.register_adapter(Layer, LayerAdapter())
    saved, live = [Meter(), Layer(2, 5)], [Meter(), Layer(2, 0)]
    saved[0].total = 3
    restored(path, saved, live)
    assert_same((live[0].total, vars(live[1])), (3, vars(saved[1])))
    with pytest.raises(keepstep.MismatchError, match="x/1/w"):
        restored(path, saved, [Meter(), Layer(3, 0)])
    with pytest.raises(TypeError, match="instance of a subclass"):
        keepstep.register_adapter(Meter, MeterAdapter)


@pytest.mark.parametrize("make", [Net, lambda: Buffer(2), lambda: {"n": np.random.rand()}])
def test_a_root_object_and_names_share_the_top_level(path, make):
    def state(root):
        return root if isinstance(root, dict) else dict(root.state_dict())

    saved = Checkpoint(make(), step=4, inner=Checkpoint(epoch=2))
    saved.write(path)
    live = Checkpoint(make(), step=0, inner=Checkpoint(epoch=0))
    live.restore(path).assert_consumed()
    assert_same(state(live.root), state(saved.root))
    assert (live.step, live.inner.epoch, keepstep.load(path, select="step")) == (4, 2, 4)


def test_names_that_collide_are_refused(path):
    with pytest.raises(keepstep.UnsupportedError, match="already has a child called 'a'"):
        Checkpoint(Net(), a=1).write(path)
    for name in ("save", "save_counter", "wait"):
        with pytest.raises(ValueError, match=name):
            Checkpoint(**{name: 1})


def test_a_checkpoint_can_be_copied_and_pickled(path):
    ckpt = Checkpoint(x=np.ones(2))
    ckpt.save(path)
    for twin in (copy.deepcopy(ckpt), pickle.loads(pickle.dumps(ckpt))):
        assert twin.x is not ckpt.x
        assert twin.save(path) == f"{path}-2"


def test_list_objects_shows_what_a_save_would_hold():
    net = Net(["a"])
    found = keepstep.list_objects(Checkpoint(model=net, step=3))
    assert list(found) == ["model", "model/a", "model/a/weight", "model/a/bias", "step"]
    assert found["model/a/weight"] is net.a.weight


def test_messages_escape_what_a_terminal_would_act_on(path):
    with pytest.raises(keepstep.MismatchError) as caught:
        restored(path, {"\x1b[2J\n": np.ones(1)}, {"\x1b[2J\n": np.ones(2)})
    assert "x/\\x1b[2J\\n: live" in str(caught.value)
    assert "\x1b" not in str(caught.value)
