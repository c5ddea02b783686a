"""A bucket gets only the changed stripes of a replay buffer."""

import shutil

import pytest

from keepstep import Checkpoint, CheckpointManager, Mirror
from tests.support import buffers
from tests.support.compare import assert_same

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("role", ["run folder", "mirror"])
def test_unchanged_stripes_are_not_uploaded_again_even_from_a_new_machine(role, faulty, run):
    how = {"directory": faulty.url, "options": faulty.options}
    if role == "mirror":
        how = {"directory": run, "mirror": Mirror(faulty.url, 1, options=faulty.options)}
    shares, last, requests = [], None, faulty.faults.requests
    for saves in (3, 1, 0):
        ring = buffers.one_array(seed=saves)
        ckpt = Checkpoint(buffer=ring.state)
        with CheckpointManager(ckpt, max_to_keep=1, incremental=True, **how) as manager:
            if manager.restore_or_initialize() or last is not None:
                assert_same(ring.state, last)
            for _ in range(saves):
                ring.advance()
                requests.clear()
                manager.save()
                if role == "mirror":
                    manager.wait_for_mirror()
                shares.append(sum(int(r.get("CONTENT_LENGTH") or 0) for r in requests) / ring.size)
        last = ring.state
        shutil.rmtree(run, ignore_errors=True)
    assert shares[0] > 1
    assert max(shares[1:]) < 0.05
