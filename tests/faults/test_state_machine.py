"""Any history of saves, failures, crashes and restarts, against a model of what must remain."""

import contextlib
import tempfile
import warnings
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import keepstep
from tests.support import runs
from tests.support.disk import Disk, Killed

steps = st.integers(1, 4)


class Run(RuleBasedStateMachine):
    """The model is the list of saves, and which of them were acknowledged."""

    def __init__(self):
        super().__init__()
        self.stack = contextlib.ExitStack()
        folder = self.stack.enter_context(tempfile.TemporaryDirectory())
        self.disk = self.stack.enter_context(Disk(Path(folder, "disk")).installed())
        self.run, self.version = self.disk.root / "runs/a", 0
        self.may_resume_from = {None}
        self.may_hold = {}  # By step, the versions that its folder may have.
        self.must_keep = {}  # By acknowledged step, how many saves have been tried since.

    def teardown(self):
        self.stack.close()

    @initialize(keep=st.integers(1, 3), incremental=st.booleans())
    def start(self, keep, incremental):
        self.reopen(keep, incremental, blocking=True)

    @rule(keep=st.integers(1, 3), incremental=st.booleans(), blocking=st.booleans())
    def reopen(self, keep, incremental, blocking):
        self.keep, self.settings = keep, {"incremental": incremental, "blocking": blocking}
        self.manager = runs.resumed_manager(self.run, keep, **self.settings)

    def attempt(self, step):
        self.version += 1
        self.may_resume_from.add(self.version)
        self.may_hold.setdefault(step, set()).add(self.version)
        self.must_keep = {s: n + 1 for s, n in self.must_keep.items() if n + 1 < self.keep}
        runs.save(self.manager, step, self.version)
        self.manager.wait()
        self.may_resume_from, self.may_hold[step] = {self.version}, {self.version}
        self.must_keep[step] = 0

    @rule(step=steps)
    def save_and_prune(self, step):
        self.attempt(step)
        assert len(self.manager.checkpoints) <= self.keep
        runs.assert_no_litter(self.run)

    @rule(step=steps, after=st.integers(0, 30), kill=st.booleans())
    def save_with_a_fault(self, step, after, kill):
        self.disk.arm(after, kill=kill)
        with warnings.catch_warnings(), contextlib.suppress(Killed, OSError):
            warnings.filterwarnings("ignore", "Could not remove old files")
            self.attempt(step)
        self.disk.disarm()
        if kill:
            self.reopen(self.keep, **self.settings)

    @rule(random=st.randoms(use_true_random=True))
    def cut_power(self, random):
        self.disk.cut_power(random.choice)
        self.reopen(self.keep, **self.settings)

    @invariant()
    def restores_the_last_acknowledged_save_or_a_later_one(self):
        assert runs.resume_after_crash(self.run) in self.may_resume_from

    @invariant()
    def every_checkpoint_is_whole_and_none_is_lost(self):
        found = {int(p.rpartition("-")[2]): p for p in keepstep.list_checkpoints(self.run)}
        assert found.keys() >= self.must_keep.keys()
        for step, path in found.items():
            assert runs.version_of(keepstep.load(path)) in self.may_hold[step]


TestRun = Run.TestCase
TestRun.settings = settings(max_examples=60, stateful_step_count=25)
