"""The mirror's warnings follow the scope in which its manager was created."""

import warnings

import pytest

from keepstep import KeepstepWarning, Mirror
from keepstep.manifest.patterns import Patterns
from keepstep.runtime.warnings import WarningScope
from tests.run.test_mirror import come_up, go_down
from tests.support import runs


@pytest.mark.parametrize("harmless", [[], ["mirror-failed"]])
def test_harmless_reaches_the_thread_of_the_mirror(tmp_path, harmless):
    safe = tmp_path / "mount" / "safe"
    with WarningScope(Patterns(harmless)).active():
        manager = runs.manager_for(tmp_path / "run", mirror=Mirror(safe), harmless=harmless)
    with warnings.catch_warnings(record=True, action="always") as caught, manager:
        runs.save(manager, 1, 1)
        manager.wait_for_mirror()
        go_down(safe)
        runs.save(manager, 2, 2)
        runs.until(lambda: manager.mirror_status.error)
        come_up(safe)
    codes = [one.message.code for one in caught if one.category is KeepstepWarning]
    assert codes == ([] if harmless else ["mirror-failed"])
