"""A job that is forked from a parent behaves as a new interpreter does."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support import processes
from tests.support.processes import run_python, start_python
from tests.support.runs import until

PRELOAD = ("numpy.random",)
both_ways = pytest.mark.parametrize("preload", [(), PRELOAD], ids=["new", "forked"])

DESCRIBE = """
import json, multiprocessing, os, signal, sys

def name():
    return __name__

if __name__ == "__main__":
    found = [sys.argv, sys.path[0], os.getcwd(), os.environ["KEEPSTEP_OWN"], os.getpgid(0)]
    found += [str(signal.getsignal(n)) for n in (signal.SIGINT, signal.SIGCHLD, signal.SIGTERM)]
    found += ["keepstep" in sys.modules, sorted(os.listdir("/dev/fd"))]
    if sys.argv[0] != "-c":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            found += [__file__, pool.apply(name)]
    print(json.dumps(found))
"""


@pytest.mark.parametrize("how", [["-c", DESCRIBE], ["-m", "job"], ["job.py"]], ids=lambda a: a[0])
def test_it_starts_as_a_new_interpreter_does(tmp_path, how):
    (tmp_path / "job.py").write_text(DESCRIBE)
    options = {"cwd": tmp_path, "env": os.environ | {"KEEPSTEP_OWN": str(tmp_path)}}
    new, forked = (processes.run(*how, "a", preload=p, **options).stdout for p in ((), PRELOAD))
    assert json.loads(forked) == json.loads(new)


@both_ways
@pytest.mark.parametrize(
    ("ending", "status"),
    [("pass", 0), ("sys.exit(3)", 3), ("1 / 0", 1), ("signal.raise_signal(2)", -signal.SIGINT)],
)
def test_it_ends_with_its_threads_its_exit_handlers_and_its_status(preload, ending, status):
    script = f"""
        import atexit, signal, sys, threading
        atexit.register(print, "handler")
        threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
        {ending}
    """
    assert run_python(script, status=status, preload=preload).stdout == "thread\nhandler\n"


@both_ways
def test_it_can_lead_a_process_group_and_be_killed(preload):
    with start_python("input()", process_group=0, preload=preload) as job:
        assert job.poll() is None
        os.killpg(job.pid, signal.SIGKILL)
        assert job.wait() == -signal.SIGKILL


@pytest.mark.parametrize(
    ("preload", "draw"),
    [
        (PRELOAD, "import random; print(random.random())"),
        (PRELOAD, "import numpy; print(numpy.random.rand())"),
        pytest.param(
            processes.TORCH, "import torch; print(torch.initial_seed())", marks=pytest.mark.slow
        ),
    ],
    ids=["random", "numpy", "torch"],
)
def test_each_job_has_its_own_rng_state(preload, draw):
    assert run_python(draw, preload=preload).stdout != run_python(draw, preload=preload).stdout


def test_a_setting_that_is_read_at_import_gets_a_parent_of_its_own():
    def hash_with(seed):
        env = os.environ | {"PYTHONHASHSEED": seed}
        return run_python("print(hash('a'))", env=env, preload=PRELOAD).stdout

    assert hash_with("1") != hash_with("2")


def test_the_client_starts_a_job_as_a_new_interpreter_does(tmp_path):
    (tmp_path / "job.py").write_text(DESCRIBE.replace(", os.getpgid(0)", ", input()"))
    options = {"cwd": tmp_path, "env": os.environ | {"KEEPSTEP_OWN": "set after the imports"}}
    new, forked = (
        subprocess.check_output([*python, "job.py", "a"], input="typed\n", text=True, **options)
        for python in ([sys.executable], processes.python_command(PRELOAD))
    )
    assert json.loads(forked) == json.loads(new)


@pytest.mark.parametrize(
    ("ending", "status", "output"),
    [
        ("pass", 0, b"handler\n"),
        ("sys.exit(3)", 3, b"handler\n"),
        ("signal.raise_signal(15)", -signal.SIGTERM, b""),
        ("os.killpg(0, 9)", -signal.SIGKILL, b""),
    ],
)
def test_the_client_ends_as_its_job_does(ending, status, output):
    script = f"import atexit, os, signal, sys; atexit.register(print, 'handler'); {ending}"
    command = [*processes.python_command(PRELOAD), "-c", script]
    done = subprocess.run(command, stdout=subprocess.PIPE, start_new_session=True)
    assert (done.returncode, done.stdout) == (status, output)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_job_and_its_children_end_when_the_clients_group_is_killed():
    script = "import os, time; os.fork(); os.write(1, b'%d\\n' % os.getpid()); time.sleep(600)"
    command = [*processes.python_command(PRELOAD), "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as client:
        pids = [int(client.stdout.readline()) for _ in range(2)]
        os.killpg(client.pid, signal.SIGKILL)
    until(lambda: all(map(processes.has_ended, pids)))


def test_a_parent_that_cannot_import_says_why():
    with pytest.raises(RuntimeError, match="no_such_module"):
        processes.start("-c", "", preload=["no_such_module"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_parent_and_its_jobs_end_when_their_owner_is_killed():
    script = """
        import os, signal
        from tests.support import processes
        job = processes.start("-c", "import time; time.sleep(600)", preload=["json"])
        print(job.pid, job._parent._process.pid, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    with start_python(script) as owner:
        job, parent = owner.stdout.readline().split()
    until(lambda: processes.has_ended(job) and processes.has_ended(parent))
