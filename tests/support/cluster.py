"""Jobs that share folders, beside a model of what no job may take from another.

The model knows nothing of keepstep's ids. It goes by what each job was told to do, and by the
values in the checkpoints. Without mirrors, all jobs have one folder. With them, two experiments
each have a mirror, and take turns on the scratch folders of two nodes.
"""

import contextlib
import itertools
import shutil
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

import keepstep
from tests.support.disk import Killed
from tests.support.jobs import MILESTONE_EVERY, DiedError

STARTS = ("resume", "restore", "restore first", "stray", "late mount")


@dataclass
class Save:
    label: str
    step: int
    is_finite: bool
    supersedes: frozenset


@dataclass(eq=False)
class Running:
    """A live job. `known` has the saves that its next one supersedes."""

    job: object
    experiment: int
    node: int
    has_milestones: bool
    label: str = ""
    step: int = 0
    has_state: bool = False
    known: frozenset = field(default_factory=frozenset)


class Cluster:
    def __init__(self, top, has_mirrors, spawn):
        self._top, self.has_mirrors, self._spawn = top, has_mirrors, spawn
        self.running, self.counts = [], Counter()
        self._serials, self._saves = itertools.count(1), {}
        self._experiments, self._run_ids = {}, {}  # By label.
        self._newest, self._milestones, self._mirrored = set(), set(), set()
        self._rollbacks, self._chosen, self._unsure = [], set(), set()

    # What happens.

    def start(self, how, experiment, node, max_to_keep, has_milestones, **settings):
        """Start a job beside those that are running, which then count as hung."""
        if self.has_mirrors:
            how = "resume" if how in ("restore first", "late mount") else how
        else:
            experiment = node = 0
        places = self._node(node), self._mirror(experiment), max_to_keep, has_milestones
        one = Running(self._spawn(*places, **settings), experiment, node, has_milestones)
        self.running.append(one)
        one.label = f"run-{next(self._serials)}"
        self._experiments[one.label] = experiment
        self.counts[how] += 1
        if how == "stray":
            one.job.send("start", how, one.label)()
        elif how == "late mount":
            with self._unmounted():
                assert one.job.send("start", "resume", one.label)()[0] == 0
        else:
            self._resume(one, how)
        return one

    def save(self, *requests):
        """Have some jobs save at once. A request is a job, its steps, and whether it is finite."""
        sent = []
        for one, steps, is_finite in requests:
            # In a run's first save, NaN counts as a placeholder.
            serial, is_finite = next(self._serials), is_finite or not one.has_state
            self._saves[serial] = Save(one.label, one.step + steps, is_finite, one.known)
            sent.append((one, serial, one.job.send("save", serial, one.step + steps, is_finite)))
        outcomes = [(one, serial, _outcome(result)) for one, serial, result in sent]
        for one, serial, outcome in sorted(outcomes, key=lambda o: not self._saves[o[1]].is_finite):
            if outcome == "refused":  # It would have replaced the only finite checkpoint.
                assert not self._saves[serial].is_finite
            elif outcome == "died":
                self.counts["killed in a save"] += 1
                self.kill(one)
                if serial in self._everywhere():
                    self._note_commit(serial)
            else:
                assert outcome[0] == self._saves[serial].is_finite
                self._note_acknowledged(one, serial, outcome[1])

    def rollback(self, one, steps_back):
        visible, before = self._visible_to(one), one.step - steps_back + 1
        own = {s for s in visible if self._saves[s].label == one.label}
        if not (one.has_state and own):
            return
        fit = {s for s in own if self._saves[s].is_finite and self._saves[s].step < before}
        try:
            serial = one.job.send("rollback", before)()
        except keepstep.NotFoundError:
            assert not fit
            return
        assert serial in fit
        self.counts["rollbacks"] += 1
        if own - one.known - self._read(self._node(one.node)):
            self._unsure.add(one.label)  # A rollback goes by the mirror as it was last seen.
        self._take_up(one, serial, visible)
        self._rollbacks.append((one.known, serial))

    def export(self, one, format):
        self.counts["exports"] += 1
        one.job.send("export", self._top / f"export-{format}", format)()

    def use_a_second_manager(self, one, on_same_folder):
        self.counts["second managers"] += 1
        if on_same_folder:
            one.job.send("replace_manager")()
        else:
            one.job.send("save_with_a_second_manager", self._top / "second")()

    def kill(self, one):
        one.job.kill()
        self.running.remove(one)

    def kill_all(self):
        for one in list(self.running):
            self.kill(one)

    def lose_node(self, node):
        """Only what has reached a mirror, or lies on the other node, is expected after this."""
        if self.has_mirrors:
            self.counts["lost nodes"] += 1
            for one in [one for one in self.running if one.node == node]:
                self.kill(one)
            shutil.rmtree(self._node(node), ignore_errors=True)
            left = self._everywhere()
            self._newest &= left
            self._milestones = {s for s in self._milestones if self._has_milestone(s, left)}

    # What must hold.

    def check(self):
        found = self._everywhere()
        assert self._newest <= found, f"newest finite saves lost: {self._newest - found}"
        for serial in self._milestones:
            assert self._has_milestone(serial, found), f"milestone {serial} lost"
        for experiment in (0, 1) if self.has_mirrors else ():
            there = self._read(self._mirror(experiment))
            assert {self._experiments[self._saves[s].label] for s in there} <= {experiment}
            finite = {self._saves[s].label for s in there if self._saves[s].is_finite}
            for serial in self._mirrored:
                save = self._saves[serial]
                if self._experiments[save.label] == experiment:
                    assert not save.is_finite or save.label in finite
                    assert serial not in self._milestones or self._has_milestone(serial, there)

    def _resume(self, one, how):
        visible = self._visible_to(one)
        eligible = {s for s in visible if self._experiments[self._saves[s].label] == one.experiment}
        mirrored = {self._saves[s].label for s in self._read(self._mirror(one.experiment))}
        eligible = {s for s in eligible if not mirrored or self._saves[s].label in mirrored}
        labels = sorted({self._saves[s].label for s in eligible})
        try:
            serial, run_id = one.job.send("start", how, one.label)()
        except keepstep.KeepstepError:
            self.counts["refusals"] += 1
            assert len(labels) > 1 or (visible and not labels)
            if not (known := [label for label in labels if label in self._run_ids]):
                one.job.send("start", "stray", one.label)()
                return
            serial, run_id = self._choose(one, known[len(visible) % len(known)])
        if not serial:
            assert not eligible, "it has started from scratch"
            return
        save = self._saves[serial]
        assert serial in eligible or save.label in self._chosen
        assert self._run_ids.setdefault(save.label, run_id) == run_id
        own = {s for s in visible if self._saves[s].label == save.label}
        others = [{s for s in visible if self._saves[s].label == other} for other in labels]
        is_behind = any(self._highest_tip(some) > self._highest_tip(own) for some in others)
        assert not is_behind or save.label in self._chosen, "it has taken a stray for the run"
        if len({self._saves[s].label for s in visible}) > 1:
            self._chosen.add(save.label)
        if (ends := self._branch_ends(own)) <= own and save.label not in self._unsure:
            assert serial in ends
            assert save.step == max(self._saves[end].step for end in ends)
            self.counts["forks"] += len(ends) > 1
        self._take_up(one, serial, visible)

    def _choose(self, one, label):
        """Choose a run, and check that a restart would remember that."""
        serial, run_id = one.job.send("start", "resume", one.label, self._run_ids[label])()
        assert self._saves[serial].label == label
        self._chosen.add(label)
        again = self._spawn(self._node(one.node), self._mirror(one.experiment), 1, False)
        try:
            assert again.send("start", "resume", "")() == (serial, run_id)
        finally:
            again.kill()
        return serial, run_id

    def _take_up(self, one, serial, visible):
        save = self._saves[serial]
        own = {s for s in visible if self._saves[s].label == save.label}
        one.label, one.step, one.has_state = save.label, save.step, True
        one.known = one.known.union(own, *(self._saves[s].supersedes for s in own))

    def _note_commit(self, serial):
        if (save := self._saves[serial]).is_finite:
            self._newest -= save.supersedes

    def _note_acknowledged(self, one, serial, run_id):
        save = self._saves[serial]
        assert self._run_ids.setdefault(save.label, run_id) == run_id
        assert list(self._run_ids.values()).count(run_id) == 1
        self.counts["saves"] += 1
        self.counts["not finite"] += not save.is_finite
        self._note_commit(serial)
        if save.is_finite:
            self._newest.add(serial)
        if one.has_milestones and save.step // MILESTONE_EVERY > one.step // MILESTONE_EVERY:
            self._milestones.add(serial)
            self.counts["milestones"] += 1
        if self.has_mirrors:
            self._mirrored.add(serial)
        one.step, one.has_state, one.known = save.step, True, one.known | {serial}

    def _has_milestone(self, serial, found):
        """The run itself may have saved that step again."""
        step = self._saves[serial].step
        later = (self._saves[s] for s in found)
        return serial in found or any(s.step == step and serial in s.supersedes for s in later)

    def _tips(self, serials):
        return serials.difference(*(self._saves[s].supersedes for s in serials))

    def _branch_ends(self, serials):
        """The tips, or for one that a job has rolled back from, where that went."""
        went_to = {s: restored for known, restored in self._rollbacks for s in known}
        return {went_to.get(tip, tip) for tip in self._tips(serials)}

    def _highest_tip(self, serials):
        return max(self._saves[s].step for s in self._tips(serials))

    # The folders.

    def _node(self, node):
        return self._top / f"node-{node}"

    def _mirror(self, experiment):
        return self._top / f"mirror-{experiment}" if self.has_mirrors else None

    def _visible_to(self, one):
        return self._read(self._node(one.node)) | self._read(self._mirror(one.experiment))

    def _everywhere(self):
        folders = [place(number) for place in (self._node, self._mirror) for number in (0, 1)]
        return set().union(*map(self._read, folders))

    def _read(self, folder):
        """The serial numbers in a folder. Each checkpoint must verify, and be of one save."""
        found = set()
        for path in keepstep.list_checkpoints(folder) if folder else ():
            state = keepstep.load(path)
            save = self._saves[state["serial"]]
            weights = [state["serial"] if save.is_finite else np.nan] * 4
            np.testing.assert_array_equal(state["weights"], weights)
            assert (state["label"], state["step"]) == (save.label, save.step)
            found.add(state["serial"])
        return found

    @contextlib.contextmanager
    def _unmounted(self):
        folder, away = self._node(0), self._top / "away"
        with contextlib.ExitStack() as stack:
            if folder.exists():
                stack.callback(folder.rename(away).rename, folder)
            yield


def _outcome(result):
    try:
        return result()
    except FileExistsError:
        return "refused"
    except (DiedError, Killed):
        return "died"
