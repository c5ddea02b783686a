"""The promises that hold in every framework, tried on each specimen of the catalogue."""

import gc
import weakref

import pytest

import keepstep
from keepstep.runtime.log import byte_count
from tests.specimens import CATALOGUE, of_jax, of_keras, of_tensorflow, of_torch  # noqa: F401
from tests.support.compare import assert_same
from tests.support.display import rows_of
from tests.support.files import data_files, flip
from tests.support.hooks import installed_hooks
from tests.support.warns import ignoring

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=CATALOGUE)
def make(request):
    return lambda seed, width=4: CATALOGUE[request.param](seed, width)


@pytest.fixture(scope="module")
def unbroken(make, tmp_path_factory):
    """A run with checkpoints from step 0 and 3, and its values at step 3 and 5."""
    run, folder = make(0), tmp_path_factory.mktemp("unbroken")
    if run.build:
        run.build()
    run.first = run.ckpt.write(folder / "0")
    run.at_3 = run.train(0, 3).values()
    run.saved = run.ckpt.write(folder / "3", blocking=False)
    run.at_5 = run.train(3, 5).values()  # Which changes, or donates, what is being saved.
    run.ckpt.wait()
    return run


def contents(path):
    with keepstep.load_checkpoint(path) as reader:
        return {key: reader.get_tensor(key) for key in sorted(reader.keys())}


def test_a_new_unbuilt_run_resumes_on_the_same_bits_and_leaves_no_hook(make, unbroken):
    run = make(1)
    status = run.ckpt.restore(unbroken.saved)
    assert_same(run.train(3, 5).values(), unbroken.at_5)
    assert installed_hooks() == []
    status.assert_consumed()


def test_a_run_goes_back_in_place_and_repeats_its_steps(unbroken):
    unbroken.ckpt.restore(unbroken.saved).assert_consumed()
    assert_same(unbroken.values(), unbroken.at_3)
    assert_same(unbroken.train(3, 5).values(), unbroken.at_5)


def test_a_checkpoint_from_before_the_first_step_empties_the_slots(unbroken):
    if unbroken.build is None:  # Sonnet's slots are plain lists, which cannot be told from weights.
        with pytest.raises(keepstep.MismatchError, match="optimizer/m/0"):
            unbroken.ckpt.restore(unbroken.first)
        return
    unbroken.ckpt.restore(unbroken.first).assert_consumed()
    assert_same(unbroken.train(0, 5).values(), unbroken.at_5)


@ignoring("unclaimed-values")
def test_saving_straight_after_a_restore_loses_nothing(make, unbroken, path):
    run = make(1)
    run.ckpt.restore(unbroken.saved)
    run.ckpt.write(path)
    assert_same(contents(path), contents(unbroken.saved))
    unbroken.ckpt.restore(path).assert_consumed()
    assert_same(unbroken.values(), unbroken.at_3)


def test_damage_changes_nothing(unbroken, path):
    unbroken.ckpt.write(path)
    flip(data_files(path)[0], -1)
    before = unbroken.train(5, 6).values()
    with pytest.raises(keepstep.CorruptError):
        unbroken.ckpt.restore(path)
    assert_same(unbroken.values(), before)


def test_another_shape_changes_nothing(make, unbroken, path):
    wider = make(1, width=5)
    (wider.build or (lambda: wider.train(0, 1)))()
    wider.ckpt.write(path)
    before = unbroken.values()
    with pytest.raises(keepstep.MismatchError, match=r"live float32\[.*4.*saved float32\[.*5"):
        unbroken.ckpt.restore(path)
    assert_same(unbroken.values(), before)


def test_closing_a_restore_takes_its_hooks_away(unbroken):
    status = keepstep.Checkpoint().restore(unbroken.saved)
    assert installed_hooks()
    status.close()
    assert installed_hooks() == []


def test_pending_values_keep_no_model_alive(make, unbroken):
    run = make(1)
    run.ckpt.restore(unbroken.saved).expect_partial()
    watched = weakref.ref(run.ckpt), *map(weakref.ref, filter(None, [vars(run.ckpt).get("model")]))
    del run
    gc.collect()
    assert [ref() for ref in watched] == [None] * len(watched)
    assert installed_hooks() == []


def test_a_notebook_shows_the_size_of_a_save_and_builds_nothing(make, path):
    run = make(0)
    rows_of(run.ckpt)
    run.train(0, 1)
    rows = rows_of(run.ckpt)
    assert_same(run.values(), make(0).train(0, 1).values())
    run.ckpt.write(path)
    _, count, size, _ = rows.pop("Total")
    assert not any("Cannot" in notes for *_, notes in rows.values())
    if size.startswith("≥"):
        assert 0 < int(count.removeprefix("≥ ")) <= len(contents(path))
    else:
        assert (count, size) == (str(len(contents(path))), byte_count(run.ckpt.last_save.bytes))
