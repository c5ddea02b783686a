import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations

import keepstep
from keepstep import Checkpoint
from tests.support import files
from tests.support.compare import assert_same
from tests.support.models import Net, batch, scramble, slots, trained, weights


def keys_of(path):
    with keepstep.load_checkpoint(path) as reader:
        return reader.keys()


@pytest.fixture(scope="module")
def _process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def hooked(model):
    model.register_load_state_dict_post_hook(lambda *_: None)
    return model


WRAPPERS = {
    "compile": lambda m: torch.compile(m, backend="eager"),
    "ddp": nn.parallel.DistributedDataParallel,
    "data-parallel": nn.DataParallel,
    "activations": checkpoint_wrapper,
    "both": lambda m: torch.compile(nn.parallel.DistributedDataParallel(m), backend="eager"),
}


@pytest.mark.usefixtures("_process_group")
@pytest.mark.parametrize("where", ["outer", "inner", "inner-of-hooked"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrappers_add_nothing_to_a_path(path, wrapper, where):
    def build(wrapped):
        net = Net()
        layers = nn.ModuleList([net.a, net.b])
        if wrapped and where != "outer":
            net.a = WRAPPERS[wrapper](hooked(net).a if where == "inner-of-hooked" else net.a)
        return WRAPPERS[wrapper](net) if wrapped and where == "outer" else net, layers

    for first in (True, False):
        (old, old_layers), (new, new_layers) = build(first), build(not first)
        Checkpoint(model=old).write(path)
        assert keys_of(path) == ["model/a/weight", "model/a/bias", "model/b/weight", "model/b/bias"]
        ckpt = Checkpoint(model=new)
        ckpt.restore(path).assert_consumed()
        assert ckpt.model is new
        assert_same(weights(new_layers), weights(old_layers))


def test_a_real_child_called_module_keeps_its_name(path):
    Checkpoint(model=Net(["module"]), ema=torch.optim.swa_utils.AveragedModel(Net("a"))).write(path)
    assert {"model/module/weight", "ema/module/a/weight", "ema/n_averaged"} <= set(keys_of(path))


def tied():
    net = Net()
    net.b.weight = net.a.weight
    return net


@pytest.mark.parametrize("as_state_dict", [False, True])
def test_tied_weights_are_stored_once(path, as_state_dict):
    keepstep.save(path, tied().state_dict() if as_state_dict else tied())
    assert files.manifest(path)["head"]["data_size"] == (16 + 4 + 4) * 4


def test_tied_weights_stay_tied_and_untied_layers_both_get_the_value(path):
    old, new, untied = tied(), tied(), Net()
    keepstep.save(path, old)
    for model in (new, untied):
        Checkpoint(model).restore(path).assert_consumed()
        assert_same(weights(model), weights(old))
    assert new.a.weight is new.b.weight
    assert untied.a.weight.data_ptr() != untied.b.weight.data_ptr()


def test_two_saved_values_for_one_tied_weight_are_an_error_unless_equal(path):
    old = Net()
    with pytest.raises(keepstep.MismatchError, match="b/weight: is tied to a/weight"):
        Checkpoint(tied()).restore(keepstep.save(path, old))
    old.b.weight.data.copy_(old.a.weight)
    Checkpoint(tied()).restore(keepstep.save(path, old)).assert_consumed()


def test_a_tied_weight_needs_only_one_of_its_paths_saved(path):
    old = Net()
    old.b.weight = None
    Checkpoint(tied()).restore(keepstep.save(path, old)).assert_consumed()


def test_buffers_are_state_unless_they_say_they_are_not(path):
    def build():
        norm = nn.BatchNorm1d(4)
        norm.register_buffer("scratch", torch.rand(2), persistent=False)
        return nn.Sequential(norm)

    old, new = build(), build()
    old(batch())
    scratch = new[0].scratch.clone()
    Checkpoint(new).restore(keepstep.save(path, old)).assert_consumed()
    assert_same((weights(new), new[0].scratch), (weights(old), scratch))


def test_a_buffer_that_is_none_takes_its_saved_value_unless_it_was_turned_off(path):
    old, new = nn.BatchNorm1d(4), nn.BatchNorm1d(4, track_running_stats=False)
    status = Checkpoint(new).restore(keepstep.save(path, old))
    assert (new.running_mean, len(status.pending)) == (None, 3)

    old, new = nn.Module(), nn.Module()
    old.register_buffer("mean", torch.ones(2))
    new.register_buffer("mean", None)
    Checkpoint(new).restore(keepstep.save(path, old)).assert_consumed()
    assert new.state_dict()["mean"].tolist() == [1, 1]


class Extra(Net):
    extra = None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize("hooks", ["none", "at-save", "at-restore"])
@pytest.mark.parametrize("extra", [{"vocab": ["a"], "t": torch.ones(3)}, torch.ones(2), 7])
def test_extra_state_is_handed_over_whole(path, extra, hooks):
    old, new = Extra(), Extra()
    old.extra, new.extra = extra, {"vocab": [], "other": torch.zeros(9)}
    keepstep.save(path, hooked(old) if hooks == "at-save" else old)
    Checkpoint(hooked(new) if hooks == "at-restore" else new).restore(path).assert_consumed()
    assert_same((new.extra, new.a.bias), (extra, old.a.bias))


class Version2(nn.Module):
    """Once stored `weight`. Now stores it transposed, as `kernel`."""

    _version = 2

    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.rand(4, 3))

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        if metadata["version"] < 2:
            state[f"{prefix}kernel"] = state.pop(f"{prefix}weight").T
        super()._load_from_state_dict(state, prefix, metadata, *args)


def test_a_module_sees_the_version_that_was_saved(path):
    old, new, newer = (
        nn.Sequential(m) for m in (nn.Linear(4, 3, bias=False), Version2(), Version2())
    )
    Checkpoint(new).restore(keepstep.save(path, old)).assert_consumed()
    Checkpoint(newer).restore(keepstep.save(path, new)).assert_consumed()
    assert_same(newer[0].kernel, old[0].weight.T)


def renaming():
    def on_save(module, state, prefix, _):
        state[f"{prefix}half.bias"] = state.pop(f"{prefix}a.bias") / 2

    def on_load(module, state, prefix, *_):
        state[f"{prefix}a.bias"] = state.pop(f"{prefix}half.bias") * 2

    net = Net()
    net.register_state_dict_post_hook(on_save)
    net.register_load_state_dict_pre_hook(on_load)
    return net


def observer():
    made = torch.ao.quantization.PerChannelMinMaxObserver()
    made(torch.rand(int(torch.randint(2, 99, ())), 3))
    return made


def quantized():
    return torch.ao.quantization.quantize_dynamic(Net(), {nn.Linear})


@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning:torch", "ignore::FutureWarning"
)
@pytest.mark.parametrize(
    "make",
    [
        renaming,
        observer,
        quantized,
        lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
        lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
        lambda: parametrizations.orthogonal(nn.Linear(4, 4)),
        lambda: torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))),
    ],
)
def test_a_customised_module_ends_as_it_does_under_load_state_dict(path, make):
    old, new, reference = (nn.Sequential(make()).eval() for _ in range(3))
    reference.load_state_dict(old.state_dict())
    Checkpoint(model=new).restore(Checkpoint(model=old).write(path)).assert_consumed()
    if make is observer:
        assert_same(weights(new), weights(reference))
    else:
        assert_same(new(batch()), reference(batch()))


def test_slots_find_their_parameters_inside_a_customised_module_even_renamed(path):
    old, new = trained(model=hooked(Net("ab"))), trained(0, hooked(Net("za")))
    Checkpoint(model=old[0], optimizer=old[1]).write(path)
    Checkpoint(model=new[0], optimizer=new[1]).restore(
        path, rename={"model/z": "model/b"}
    ).assert_consumed()
    assert_same(list(weights(new[0]).values()), list(weights(old[0]).values()))
    assert_same(list(slots(*new).values()), list(slots(*old).values()))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Net("abc"), "Not saved: model/c/weight"),
        (lambda: Net("a"), "Not used: model/b/weight"),
        (
            lambda: nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 5)}),
            "size mismatch for b",
        ),
        (lambda: Net().double(), "cast=True"),
    ],
)
def test_a_customised_module_that_does_not_fit_is_left_unchanged(path, make, message):
    Checkpoint(model=Net(), step=1).write(path)
    ckpt = Checkpoint(model=hooked(make()), step=0)
    before = weights(ckpt.model)
    with pytest.raises(keepstep.MismatchError, match=message):
        ckpt.restore(path)
    assert_same((weights(ckpt.model), ckpt.step), (before, 0))


def test_a_customised_module_reports_what_partial_let_through(path):
    status = Checkpoint(hooked(Net("ac"))).restore(keepstep.save(path, Net("ab")), partial=True)
    assert (status.missing, status.pending) == (["c/weight", "c/bias"], ["b/weight", "b/bias"])
    assert status.restored == ["a/weight", "a/bias"]


def test_a_module_may_leave_things_out_of_its_state_dict(path):
    class Adapters(Net):
        def state_dict(self):
            return {k: v for k, v in super().state_dict().items() if k.startswith("b")}

    old, new = Adapters(), scramble(Adapters())
    Checkpoint(new).restore(keepstep.save(path, old)).assert_consumed()
    assert keys_of(path) == ["b/weight", "b/bias"]
    assert_same(new.b.bias, old.b.bias)


@pytest.mark.usefixtures("_process_group")
@pytest.mark.filterwarnings("ignore:DTensor random operators")
def test_a_sharded_tensor_on_a_mesh_of_one_is_an_ordinary_array(path):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    sharded = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)])
    assert keepstep.load(keepstep.save(path, {"w": sharded}))["w"].tolist() == [1] * 4
