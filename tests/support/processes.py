"""Running Python in a process of its own: a new interpreter, or a fork that has its imports done.

With `preload`, a job is forked from a parent that has imported those modules, which saves it
seconds. Jobs of one parent share a hash seed, and their `sys.modules` is not empty at the start.
So a test of what is imported, of the order of imports or of hashing passes no `preload`.
"""

import atexit
import functools
import gc
import importlib
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
from pathlib import Path

from keepstep.formats import table

ROOT = Path(__file__).parents[2]

# Values for `preload`. Each distinct value costs one parent in each pytest worker, so share these.
# PyTorch imports its compiler when the first optimizer is created.
TORCH = ("torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.optim")
JAX = ("jax", "optax")
TENSORFLOW = ("tensorflow", "keras", "tf_keras")
KEEPSTEP = (
    "keepstep",
    "keepstep.run.manager",
    "keepstep.loop.run",
    "keepstep.adapters.numpy",
    *table.MODULES,
)

# Python and those modules read variables with these prefixes at their start or their import.
_READ_AT_IMPORT = (
    "PYTHON",
    "LD_",
    "OMP_",
    "CUDA_",
    "TORCH_",
    "XLA_",
    "JAX_",
    "KERAS_",
    "HF_",
    "DS_",
)
_STARTING = threading.Lock()


def start(*arguments, preload=(), cwd=ROOT, env=None, **options):
    """Start `python ARGUMENTS`. The options and the result are those of `subprocess.Popen`."""
    command = [sys.executable, *map(str, arguments)]
    options |= {"cwd": cwd, "env": dict(os.environ if env is None else env), "text": True}
    if preload:
        return _Fork(_parent_for(preload, options["env"]), command, **options)
    return subprocess.Popen(command, **options)


def run(*arguments, status=0, **options):
    """Run `python ARGUMENTS` to its end, check its exit status, and return what it has printed."""
    with start(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options) as job:
        try:
            stdout, stderr = job.communicate()
        finally:
            job.kill()
    assert job.returncode == status, stdout + stderr
    return subprocess.CompletedProcess(job.args, status, stdout, stderr)


def run_python(script, *args, **options):
    """`run` for the text of a script."""
    return run("-c", textwrap.dedent(script), *args, **options)


def start_python(script, *args, **options):
    """`start` for the text of a script, with pipes for its input and output."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return start("-c", textwrap.dedent(script), *args, **pipes, **options)


def python_command(preload, env=None):
    """A command to use in place of `python`, for programs that start the job themselves.

    The job gets the command's environment, except that the modules have been imported under `env`.
    It runs its exit handlers, but objects that are alive at its end are not finalized.
    """
    parent = _parent_for(preload, dict(os.environ if env is None else env))
    parent.wait_until_ready()
    return [sys.executable, "-S", str(Path(__file__).with_name("fork_client.py")), parent.address]


def prepare_to_fork(*modules):
    """For a program that forks its own jobs: do once what each of them would have to do."""
    for module in (*KEEPSTEP, *modules):
        importlib.import_module(module)
    gc.freeze()  # Or a job's first collection would copy every page of the heap.


def has_ended(pid):
    """Whether a process is gone or a zombie. It need not be a child of this one."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def _parent_for(modules, env):
    settings = frozenset(item for item in env.items() if item[0].startswith(_READ_AT_IMPORT))
    with _STARTING:
        return _parent(os.getpid(), tuple(modules), settings)


@functools.cache
def _parent(_owner, modules, settings):
    return _Parent(modules, dict(settings))


class _Parent:
    """A running `fork_parent.py`. It ends with this process, even if this process is killed."""

    def __init__(self, modules, settings):
        env = {k: v for k, v in os.environ.items() if not k.startswith(_READ_AT_IMPORT)} | settings
        self._folder = tempfile.mkdtemp()
        self.address = os.path.join(self._folder, "socket")
        script = Path(__file__).with_name("fork_parent.py")
        command = [sys.executable, "-P", script, self.address, *modules]
        self._is_ready = False
        self.requests, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                command, stdin=theirs, stdout=self._log, stderr=self._log, cwd=ROOT, env=env
            )
        atexit.register(self._end)

    def wait_until_ready(self):
        if not self._is_ready:
            with _Fork(self, [sys.executable, "-c", "import os; os._exit(0)"], cwd=ROOT, env={}):
                self._is_ready = True

    def output(self):
        self._log.seek(0)
        return self._log.read()

    def _end(self):
        self._process.kill()
        self._process.wait()
        self.requests.close()
        self._log.close()
        shutil.rmtree(self._folder, ignore_errors=True)


class _Fork(subprocess.Popen):
    """A job that a parent has forked. `Popen` provides its pipes, its signals and `communicate`."""

    def __init__(self, parent, command, *, cwd, env, process_group=None, **streams):
        assert streams.keys() <= {"stdin", "stdout", "stderr", "text"}
        self._parent = parent
        self._request = {"cwd": cwd, "env": env, "process_group": process_group}
        super().__init__(command, **streams)

    def _execute_child(self, command, *settings):
        # These are the two ends of the pipes for stdin, stdout and stderr, or -1 where inherited.
        pipes = settings[9:15]
        ends = pipes[0], pipes[3], pipes[5]
        streams = [number if end == -1 else end for number, end in enumerate(ends)]
        self._connection, theirs = multiprocessing.Pipe()
        try:
            with theirs:
                socket.send_fds(self._parent.requests, [b"."], [theirs.fileno(), *streams])
            self._connection.send(self._request | {"arguments": command[1:]})
            self.pid = self._connection.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError(f"The parent has failed:\n{self._parent.output()}") from None
        self._close_pipe_fds(*pipes)

    def poll(self):
        return self._status_within(0)

    def wait(self, timeout=None):
        if self._status_within(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def _status_within(self, seconds):
        if self.returncode is None and self._connection.poll(seconds):
            with self._connection:
                self.returncode = self._connection.recv()
        return self.returncode
