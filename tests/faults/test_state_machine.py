"""Any history of saves, failures, crashes and restarts, against a model of what must remain."""

import contextlib
import tempfile
import warnings
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import keepstep
from tests.support import codes, runs
from tests.support.cluster import STARTS, Cluster
from tests.support.disk import Disk, Killed
from tests.support.jobs import Local
from tests.support.warns import ignoring

steps = st.integers(1, 4)
# These jobs save arbitrary steps and values, so a resumed one does differ from the one before it.
pytestmark = ignoring("resume-differs")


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
            codes.ignore("cleanup-failed")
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


has_jobs = precondition(lambda machine: machine.cluster.running)
jobs, nodes = st.integers(0, 2), st.integers(0, 1)


class SharedFolders(RuleBasedStateMachine):
    """Strays, hung jobs and reused scratch folders. `Cluster` checks each step, and each resume."""

    def __init__(self):
        super().__init__()
        self.stack = contextlib.ExitStack()
        self.folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.stack.enter_context(pytest.MonkeyPatch.context()).setattr("os.fsync", lambda _: None)

    def teardown(self):
        self.stack.close()

    @initialize(has_mirrors=st.booleans())
    def set_up(self, has_mirrors):
        self.disk = Disk(self.folder / "disk")
        if not has_mirrors:  # A mirror's thread would outlive a simulated kill.
            self.stack.enter_context(self.disk.installed())
        self.cluster = Cluster(self.disk.root, has_mirrors, Local)
        self.stack.callback(self.cluster.kill_all)
        self.start("resume", 0, 0, 1, True, False)

    def job(self, number):
        return self.cluster.running[number % len(self.cluster.running)]

    @rule(
        how=st.sampled_from(STARTS),
        experiment=nodes,
        node=nodes,
        max_to_keep=st.integers(1, 2),
        has_milestones=st.booleans(),
        incremental=st.booleans(),
    )
    def start(self, how, experiment, node, max_to_keep, has_milestones, incremental):
        if len(self.cluster.running) > 2:
            self.cluster.kill(self.job(0))
        self.cluster.start(
            how, experiment, node, max_to_keep, has_milestones, incremental=incremental
        )

    @has_jobs
    @rule(
        job=jobs,
        saves=st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=1, max_size=3),
    )
    def save(self, job, saves):
        for steps, has_nan in saves:
            self.cluster.save((self.job(job), steps, not has_nan))
            self.cluster.check()

    @precondition(lambda machine: machine.cluster.running and not machine.cluster.has_mirrors)
    @rule(job=jobs, steps=st.integers(0, 3), after=st.integers(0, 30))
    def die_in_a_save(self, job, steps, after):
        self.disk.arm(after, kill=True)
        self.cluster.save((self.job(job), steps, True))
        self.disk.disarm()

    @has_jobs
    @rule(job=jobs, steps_back=st.integers(0, 3), dies=st.booleans())
    def roll_back(self, job, steps_back, dies):
        self.cluster.rollback(one := self.job(job), steps_back)
        if dies:
            self.cluster.kill(one)
            self.start("resume", one.experiment, one.node, 1, False, False)

    @has_jobs
    @rule(job=jobs, format=st.sampled_from(["keepstep", "torch"]))
    def export(self, job, format):
        self.cluster.export(self.job(job), format)

    @has_jobs
    @rule(job=jobs, on_same_folder=st.booleans())
    def use_a_second_manager(self, job, on_same_folder):
        self.cluster.use_a_second_manager(self.job(job), on_same_folder)

    @precondition(lambda machine: machine.cluster.has_mirrors)
    @rule(node=nodes)
    def lose_a_node(self, node):
        self.cluster.lose_node(node)

    @invariant()
    def no_run_has_lost_its_newest_finite_checkpoint_or_a_milestone(self):
        self.cluster.check()


TestSharedFolders = SharedFolders.TestCase
TestSharedFolders.settings = settings(max_examples=60, stateful_step_count=25)
