"""A training job that is driven one command at a time, in this process or in one of its own."""

import itertools
import logging
import multiprocessing
import os
import signal
import traceback
import warnings

import numpy as np

import keepstep
from keepstep.policies import EverySteps
from keepstep.runtime import background

MILESTONE_EVERY = 5


class Job:
    """Each save has a serial number that is in all its values, and the label of its run."""

    def __init__(self, folder, mirror, max_to_keep, has_milestones, **settings):
        self._folder, self._settings = folder, settings | {"max_to_keep": max_to_keep}
        self._settings["keep"] = EverySteps(MILESTONE_EVERY) if has_milestones else ()
        self._settings["mirror"] = mirror and keepstep.Mirror(mirror, max_to_keep)
        self._ckpt = keepstep.Checkpoint(label="", serial=0, step=0, weights=np.zeros(4))
        self._managers = []

    def start(self, how, label, run_id=None):
        """Returns the serial number that it has resumed from, or 0, and its run's id."""
        ckpt = self._ckpt
        ckpt.label = label
        if how == "restore first":
            ckpt.restore(keepstep.latest_checkpoint(self._folder))
        manager = self.new_manager()
        if how == "restore":
            ckpt.restore(manager.latest_checkpoint)
        elif how == "resume":
            manager.restore_or_initialize(run_id=run_id)
            manager.wait_for_mirror()
        return ckpt.serial, manager.run_id

    def new_manager(self):
        self._managers.append(
            keepstep.CheckpointManager(self._ckpt, self._folder, **self._settings)
        )
        return self._managers[-1]

    def replace_manager(self):
        self._managers[-1].close()
        self.new_manager()

    def save(self, serial, step, is_finite):
        """Returns the verdict on the save, and its run's id."""
        ckpt, manager = self._ckpt, self._managers[-1]
        ckpt.serial, ckpt.step, ckpt.weights[:] = serial, step, serial if is_finite else np.nan
        manager.save(step)
        manager.wait_for_mirror()
        return manager.last_save.finite, manager.run_id

    def rollback(self, before):
        self._managers[-1].rollback(before=before)
        self._managers[-1].wait_for_mirror()
        return self._ckpt.serial

    def export(self, path, format):
        self._ckpt.write(path, keepstep.CheckpointOptions(format))

    def save_with_a_second_manager(self, folder):
        keepstep.CheckpointManager(self._ckpt, folder, 1, harmless="weights").save(self._ckpt.step)

    def vanish(self):
        """Be gone as after a kill, without the work that the end of a process does."""
        for manager in self._managers:
            background.forget(manager._run.tiers.finish)


class DiedError(Exception):
    pass


class Local:
    """A job in this process."""

    def __init__(self, *arguments, **settings):
        self._job = Job(*arguments, **settings)

    def send(self, command, *arguments):
        """Returns a function that gives the result."""

        def result():
            with warnings.catch_warnings(action="ignore", category=keepstep.KeepstepWarning):
                return getattr(self._job, command)(*arguments)

        return result

    def kill(self):
        self._job.vanish()


class Forked:
    """A job in a process of its own."""

    def __init__(self, *arguments, **settings):
        self._pipe, theirs = multiprocessing.Pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                _serve(Job(*arguments, **settings), theirs)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        theirs.close()

    def send(self, command, *arguments):
        self._pipe.send((command, arguments))
        return self._result

    def kill(self):
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        self._pipe.close()

    def _result(self):
        assert self._pipe.poll(120), "the job hangs"
        try:
            is_fine, value = self._pipe.recv()
        except EOFError:
            raise DiedError from None
        if not is_fine:
            raise value
        return value


def _serve(job, pipe):
    warnings.simplefilter("ignore", keepstep.KeepstepWarning)
    logging.disable()
    job.die_after = _die_after
    while True:
        command, arguments = pipe.recv()
        try:
            pipe.send((True, getattr(job, command)(*arguments)))
        except Exception as error:
            error.add_note(traceback.format_exc())
            pipe.send((False, error))


def _die_after(count):
    """Get SIGKILL just before a file operation, after letting so many through."""
    calls = itertools.count()
    for name in ("unlink", "replace", "fsync", "pwrite", "link", "mkdir", "rmdir"):

        def counted(*arguments, real=getattr(os, name), **keywords):  # noqa: B008
            if next(calls) == count:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments, **keywords)

        setattr(os, name, counted)
