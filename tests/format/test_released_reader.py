"""The last release reads the checkpoints whose arrays are cut into stripes."""

import os
import pickle
import subprocess

import pytest

from keepstep import Checkpoint, CheckpointManager
from tests.support import buffers
from tests.support.compare import assert_same
from tests.support.processes import ROOT, run_python
from tests.support.warns import ignoring

pytestmark = [pytest.mark.slow, ignoring("untracked-object")]
RELEASE = "0048a04"
READ = """
    import pickle, sys
    import keepstep

    source, run, out = sys.argv[1:]
    assert keepstep.__file__.startswith(source)
    keepstep.load_checkpoint(run).verify()
    with open(out, "wb") as file:
        pickle.dump(keepstep.load(run), file)
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    return folder / "src"


@pytest.mark.parametrize("layout", [buffers.views, buffers.transitions, buffers.environments_first])
def test_the_last_release_reads_stripes(layout, source, run, tmp_path):
    ring = layout()
    manager = CheckpointManager(Checkpoint(buffer=ring.state), run, incremental=True)
    for _ in range(3):
        ring.advance()
        manager.save()
    assert manager.last_save.bytes_written < 0.05 * ring.size
    out = tmp_path / "loaded"
    run_python(READ, source, run, out, env=os.environ | {"PYTHONPATH": str(source)})
    assert_same(pickle.loads(out.read_bytes()), {"buffer": ring.state})
