"""Random buffers are restored from columns wherever they can be restored without columns."""

import copy
import itertools

import pytest

import keepstep
from tests.columns.buffers import (
    assert_alike,
    columns_from,
    described,
    has_columns,
    random_state,
    without_columns,
)
from tests.support.command import as_json
from tests.support.compare import assert_same
from tests.support.warns import ignoring

pytestmark = ignoring("keys-removed")
SEEDS = range(40)


def saved_both_ways(folder, seed):
    """Returns the first layout from `seed` on that suits columns, its state, and two paths."""
    for layout in itertools.count(seed * 100):
        state, _ = random_state(layout, layout)
        with columns_from(20):
            if has_columns(first := keepstep.save(folder / "columns", state)):
                break
    with without_columns():
        return layout, state, first, keepstep.save(folder / "ordinary", state)


@pytest.mark.parametrize("seed", SEEDS)
def test_both_ways_load_and_compare_alike(tmp_path, seed):
    *_, columns, ordinary = saved_both_ways(tmp_path, seed)
    for framework in (None, "numpy"):
        found, expected = (keepstep.load(p, framework=framework) for p in (columns, ordinary))
        assert_alike(found, expected)
    as_json("diff", columns, ordinary)


@pytest.mark.parametrize("seed", SEEDS[:15])
def test_diff_finds_a_changed_item_whatever_the_columns(tmp_path, seed):
    layout, state, columns, _ = saved_both_ways(tmp_path, seed)
    state = {"replay": copy.deepcopy(list(state["replay"]))}  # Views become owners.
    select = "--select", "replay"
    with columns_from(20):
        as_json("diff", columns, keepstep.save(tmp_path / "copy", state), *select)
        state["replay"][30] = (1.5, layout)
        found = as_json("diff", columns, keepstep.save(tmp_path / "new", state), *select, status=1)
    assert "30" in {row["path"] for row in found["added"] + found["changed"]}


@pytest.mark.parametrize("other", [0, 1, 2])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_live_buffer_gets_the_saved_values_or_stays_as_it_was(tmp_path, seed, other):
    layout, state, columns, ordinary = saved_both_ways(tmp_path, seed)
    live, data = random_state(layout, layout + other)
    if other:  # Unrelated values outside the buffer need not fit the saved ones.
        live["beside"], live["recent"] = [], []
    before, data_before = described(live), [array.copy() for array in data]
    try:
        keepstep.Checkpoint(live).restore(columns).assert_consumed()
    except keepstep.MismatchError:
        assert described(live) == before
        with pytest.raises(keepstep.MismatchError):
            keepstep.Checkpoint(live).restore(ordinary)
    else:
        assert_alike(live, state)
    assert_same(data, data_before)
