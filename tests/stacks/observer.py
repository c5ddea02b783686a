"""Run a script as `__main__`, log its steps and keepstep's warnings, and perhaps kill it.

    python observer.py LOG MODULE:CLASS.METHOD STEPS SCRIPT ARGUMENTS

The process kills itself when the method has been called STEPS times and is about to be called
again. With 0, the script runs to its end. Each line of the log is a JSON object.
"""

import importlib
import json
import os
import runpy
import signal
import sys
import warnings

import keepstep
from keepstep.proof import files


def log(**event):
    with open(LOG, "a") as file:
        file.write(json.dumps(event | {"rank": int(os.environ.get("RANK", 0))}) + "\n")


class StepCounter:
    """Counts the look-ups of a method.

    A wrapper would put a frame between the script and keepstep, which reads its caller's variables.
    """

    def __init__(self, method, limit):
        self.method, self.limit, self.steps = method, limit, 0

    def __get__(self, obj, owner=None):
        if obj is not None:
            if self.limit and self.steps == self.limit:
                log(event="kill")
                signal.raise_signal(signal.SIGKILL)
            self.steps += 1
            log(event="step")
        return self.method.__get__(obj, owner)


def count_steps(target, limit):
    module, _, path = target.partition(":")
    class_name, _, method = path.partition(".")
    cls = getattr(importlib.import_module(module), class_name)
    setattr(cls, method, StepCounter(getattr(cls, method), limit))


def log_warnings():
    show = warnings.showwarning

    def log_and_show(message, *details):
        if isinstance(message, keepstep.KeepstepWarning):
            log(event="warning", code=message.code, paths=message.paths, message=str(message))
        show(message, *details)

    warnings.showwarning = log_and_show
    warnings.simplefilter("always", keepstep.KeepstepWarning)


if __name__ == "__main__":
    LOG = sys.argv[1]
    count_steps(sys.argv[2], int(sys.argv[3]))
    log_warnings()
    files._WAIT_SECONDS = 5.0  # A busy machine must still write each probe before the kill.
    del sys.argv[:4]
    sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
