import numpy as np
import pytest
import torch

import keepstep
from tests.support import files
from tests.support.compare import assert_same
from tests.support.models import Net, trained, weights


@pytest.fixture
def model(path):
    model, optimizer = trained()
    ckpt = keepstep.Checkpoint(model=model, optimizer=optimizer, step=2)
    ckpt.write(path, metadata={"note": "é", "shape": (1, 2)})
    return model


def test_the_reader_lists_and_reads_by_path(path, model):
    with keepstep.load_checkpoint(path) as reader:
        assert reader.keys()[:2] == ["model/a/weight", "model/a/bias"]
        assert reader.get_variable_to_shape_map()["optimizer/state/model/b/bias/exp_avg"] == [4]
        assert reader.get_variable_to_dtype_map()["model/a/bias"] == np.float32
        assert_same(reader.get_tensor("model/b/weight"), model.b.weight.detach().numpy())
        assert reader.get_tensor("step") == 2
        assert reader.metadata == {"note": "é", "shape": (1, 2)}
        with pytest.raises(keepstep.NotFoundError, match="Did you mean model/a/weight"):
            reader.get_tensor("model/a/wieght")
    assert files.held_under(path) == []


def test_the_reader_reads_only_what_it_is_asked_for_and_verify_reads_all(path, model):
    files.flip(files.data_files(path)[0], -1)
    with keepstep.load_checkpoint(path) as reader:
        assert_same(reader.get_tensor("model/a/bias"), model.a.bias.detach().numpy())
        for read in (reader.verify, lambda: reader.get_tensor(reader.keys()[-1])):
            with pytest.raises(keepstep.CorruptError, match="model/b/bias/exp_avg_sq"):
                read()


def test_select_gives_the_part_at_a_path(path, model):
    layer = {name: p.detach() for name, p in model.a.named_parameters()}
    assert_same(keepstep.load(path, select="model/a", framework="torch"), layer)
    assert list(keepstep.load(path, select="optimizer/state/model/a/")) == ["weight", "bias"]
    assert keepstep.load(path, select="optimizer/state/model/a/bias/step") == 2
    with pytest.raises(keepstep.NotFoundError, match="mod not found in checkpoint"):
        keepstep.load(path, select="mod")


def test_like_gives_a_new_module_and_is_left_alone(path, model):
    like = Net()
    before = weights(like)
    loaded = keepstep.load(path, like=like, select="model")
    assert isinstance(loaded.a.weight, torch.nn.Parameter)
    assert_same(weights(loaded), weights(model))
    assert_same(weights(like), before)
    with pytest.raises(keepstep.MismatchError, match="model/c/weight"):
        keepstep.load(path, like={"model": Net("abc")})


@pytest.mark.parametrize("name", ["manifest.json", ""])
def test_a_checkpoint_is_found_by_what_people_type(path, model, name):
    assert keepstep.load(f"{path}/{name}", select="step") == 2
    assert keepstep.load(files.data_files(path)[0], select="step") == 2
    assert keepstep.load(path.as_uri(), select="step") == 2


def test_bad_arguments_say_what_to_do(path, model, tmp_path):
    with pytest.raises(keepstep.NotFoundError, match="Beside it are ckpt"):
        keepstep.load(f"{path}9")
    (tmp_path / "model.pt").write_bytes(b"PK")
    with pytest.raises(keepstep.NotFoundError, match="is not a checkpoint"):
        keepstep.load(tmp_path / "model.pt")
    with pytest.raises(keepstep.UnsupportedError, match="reads and writes folders, and URLs"):
        keepstep.save("ftp://127.0.0.1/run", {})
    with pytest.raises(keepstep.UnsupportedError, match="Unknown framework"):
        keepstep.load(path, framework="pytorch")
    with pytest.raises(keepstep.UnsupportedError, match="metadata may hold only plain"):
        keepstep.save(path, {}, metadata={"w": np.ones(2)})
    with pytest.raises(ValueError, match="empty"):
        keepstep.save("", {})


def test_like_may_be_a_modules_state_dict(path, model):
    assert_same(keepstep.load(path, like=Net().state_dict(), select="model"), model.state_dict())
