"""Objects cannot be tracked under `Checkpoint`'s own names, but stored ones can still be read."""

import pytest

import keepstep
from keepstep import Checkpoint

pytestmark = pytest.mark.parametrize("name", ["last_save", "read", "sync", "save"])


def test_tracking_an_object_under_such_a_name_is_refused(name):
    with pytest.raises(ValueError, match=f"'{name}' is one of Checkpoint's own.*rename="):
        Checkpoint(**{name: 5})
    with pytest.raises(ValueError, match="another name"):
        setattr(Checkpoint(), name, 5)


def test_a_stored_object_of_that_name_loads_and_can_be_renamed(name, path):
    old = Checkpoint(step=3)
    vars(old)[name] = 5  # As an earlier release tracked it.
    old.write(path)
    assert keepstep.load(path) == {"step": 3, name: 5}
    new = Checkpoint(step=0, mine=0)
    new.restore(path, rename={"mine": name}).assert_consumed()
    assert (new.step, new.mine) == (3, 5)
