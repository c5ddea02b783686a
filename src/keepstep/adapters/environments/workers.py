"""Reaches the environments in the worker processes of `AsyncVectorEnv` and `SubprocVecEnv`.

Neither library can run a function of the whole environment in a worker, and Gymnasium keeps a
pending auto-reset in a local variable there. So this module depends on the names of the workers'
variables. `tests/rl/test_environments.py` fails when they change.
"""

import ctypes
import functools
import pickle
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from keepstep.graph import registry
from keepstep.graph.adapter import RefusedError

T = TypeVar("T")

_GYMNASIUM = "gymnasium.vector.async_vector_env.AsyncVectorEnv"
_SB3 = "stable_baselines3.common.vec_env.subproc_vec_env.SubprocVecEnv"
# The variables of a worker's loop that last from one command to the next.
_VARIABLES = {_GYMNASIUM: ("env", "autoreset", "observation"), _SB3: ("env", "reset_info")}
_METHOD = "keepstep_request"
_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2")


class Worker:
    """A worker's state. It has each variable of the worker's loop as an attribute."""

    def __init__(self, variables: dict[str, object]) -> None:
        vars(self).update(variables)
        self.global_rngs = _GlobalRngs()


class _GlobalRngs:
    """The worker's own global RNGs, from which many environments draw."""

    def state_dict(self) -> dict[str, object]:
        registry.load_imported_frameworks()
        found = {name: registry.capabilities.get(name) for name in ("python", "numpy", "torch")}
        return {name: c.generator.get_state() for name, c in found.items() if c and c.generator}

    def load_state_dict(self, state: dict[str, object]) -> None:
        for name in state.keys() & self.state_dict().keys():
            if generator := registry.capabilities[name].generator:
                generator.set_state(state[name])


def has_workers(obj: object) -> bool:
    """Whether an object is a vector environment that runs its environments in other processes."""
    cls: type = type(obj)
    return _library_of(cls) is not None


def is_shared_memory(array: Any) -> bool:
    """Whether an array lies in the memory into which the workers write their observations."""
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(getattr(array, "obj", array), ctypes.Array)


def run(vector: Any, functions: Sequence[Callable[[Worker], T]]) -> list[T]:
    """Call one function in each worker, and return the results or raise the first error.

    Changes that a function makes to the `Worker` reach the worker's loop.
    """
    cls: type = type(vector)
    library = _library_of(cls)
    assert library is not None
    _check_idle(vector)
    ignored = _take_over_signals(vector)
    requests = [
        functools.partial(_serve, _VARIABLES[library], ignored, pickle.dumps(function))
        for function in functions
    ]
    if library == _GYMNASIUM:
        vector.set_attr(_METHOD, requests)
        replies = vector.call(_METHOD)
    else:
        for index, request in enumerate(requests):
            vector.set_attr(_METHOD, request, index)
        replies = vector.env_method(_METHOD)
    results = list(map(pickle.loads, replies))
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


@functools.lru_cache(maxsize=4096)
def _library_of(cls: type) -> str | None:
    return next((name for name in registry.mro_names(cls) if name in _VARIABLES), None)


def _check_idle(vector: Any) -> None:
    if vector.closed:
        raise RefusedError("it is closed, so its workers have ended. Save before you close it")
    held = vars(vector)
    if held.get("waiting") or ("_state" in held and held["_state"].value != "default"):
        raise RefusedError("its workers are in the middle of a step. Call step_wait first")


def _take_over_signals(vector: Any) -> list[int]:
    """Return the signals that this process catches, and that its workers must now ignore.

    Slurm and Ctrl-C signal the whole job, and the workers have to live until the save is done.
    """
    defaults = (signal.SIG_DFL, signal.SIG_IGN, signal.default_int_handler, None)
    known = [getattr(signal, name) for name in _SIGNALS if hasattr(signal, name)]
    caught = [number for number in known if signal.getsignal(number) not in defaults]
    if signal.SIGTERM in caught:
        for process in vector.processes:  # `multiprocessing` ends them with SIGTERM at exit.
            process._popen.terminate = process._popen.kill
    return caught


def _serve(names: tuple[str, ...], ignored: list[int], function: bytes) -> bytes:
    """Run in a worker, whose loop is the caller. An error is returned, or the worker would end."""
    try:
        loop = sys._getframe(1)
        variables = loop.f_locals
        if not variables.keys() >= set(names):
            raise RefusedError(
                f"its workers run a loop that keepstep does not know, which lacks one of the "
                f"variables {names}. Use the library's own worker, or a synchronous vector "
                "environment"
            )
        _forget_request(variables["env"])
        for number in ignored:
            signal.signal(number, signal.SIG_IGN)
        worker = Worker({name: variables[name] for name in names})
        result = pickle.loads(function)(worker)
        for name in names:
            variables[name] = getattr(worker, name)
        if sys.version_info < (3, 13):  # Later versions write to the frame at once.
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(loop), ctypes.c_int(0))
        return pickle.dumps(result)
    except Exception as error:
        return pickle.dumps(error)


def _forget_request(env: Any) -> None:
    while vars(env).pop(_METHOD, None) is None and "env" in vars(env):
        env = env.env
