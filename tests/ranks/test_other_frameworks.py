from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import keepstep
from tests.support import processes
from tests.support.files import data_files, manifest
from tests.support.ranks import free_port

pytestmark = pytest.mark.slow


def run(module, *arguments, preload=()):
    done = processes.run("-m", f"tests.ranks.{module}", *arguments, preload=preload)
    assert done.stdout.endswith("restored\n"), done.stderr


def jax_job(path, count, devices, *, saving):
    def process(index):
        run("jax_job", path, port, index, count, devices, int(saving), preload=processes.JAX)

    port = free_port()
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(process, range(count)))


def test_jax_arrays_are_written_once_and_resharded_over_other_processes_and_devices(tmp_path):
    jax_job(tmp_path / "two", 2, 2, saving=True)
    jax_job(tmp_path / "two", 3, 1, saving=False)
    jax_job(tmp_path / "two", 1, 4, saving=False)
    jax_job(tmp_path / "one", 1, 4, saving=True)
    two, one = (keepstep.load(tmp_path / name, select="state/params") for name in ("two", "one"))
    assert all(np.array_equal(array, one["all"]) for array in (*two.values(), *one.values()))
    files = data_files(tmp_path / "two/ckpt-1")
    assert len(files) == 2
    assert (
        manifest(tmp_path / "two/ckpt-1")["head"]["data_size"]
        == manifest(tmp_path / "one/ckpt-1")["head"]["data_size"]
    )


def test_slots_and_sums_follow_a_tensorflow_strategy_inside_its_scope_or_not(path):
    run("tensorflow_job", path, preload=processes.TENSORFLOW)
