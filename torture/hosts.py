"""Train on two hosts that share only a mirror: kill ranks, cut the link, swap and replace hosts.

Each host has its own network namespace, host name and disk. That needs root.
"""

import contextlib
import itertools
import json
import shutil
import signal
import subprocess
import time
from collections import Counter

from tests.support import processes
from torture import namespaces

STEPS, FAULTS_IN_A_RUN = 100, 6
FAULTS = ("kill", "cut", "swap", "replacement")
# Survivors that get SIGTERM have the long timeout, so only the signal can end them in time.
_SHORT_TIMEOUT, _LONG_TIMEOUT, _SECONDS_TO_EXIT = 5, 600, 60
_SAVED_AFTER_SIGTERM = 128 + signal.SIGTERM


class _Cluster:
    """Two hosts and one run, with what its jobs have acknowledged so far.

    `digests` maps a rank and a step to the state that the unbroken run had there.
    """

    def __init__(self, folder, networks, digests, rng):
        self._folder, self._networks, self._digests, self._rng = folder, networks, digests, rng
        self._numbers = itertools.count()
        self._hosts = [self._new_host(), self._new_host()]
        self._host_of_rank = [0, 1]
        self.saved = self.mirrored = 0
        self.counts = Counter()
        (folder / "scratch").mkdir()

    def _new_host(self):
        (self._folder / (name := f"node{next(self._numbers)}")).mkdir(parents=True)
        return name

    def finish(self):
        """Run a job to its end."""
        with self._job(_LONG_TIMEOUT) as ranks:
            assert [rank.wait(300) for rank in ranks] == [0, 0]
        assert self.saved == STEPS

    def suffer(self, fault):
        """Run a job until a fault at a random moment ends it."""
        rng, sends_sigterm = self._rng, self._rng.random() < 0.5
        with self._job(_LONG_TIMEOUT if sends_sigterm else _SHORT_TIMEOUT) as ranks:
            self._await(ranks, rng.choice(("started", "resumed", "saved", "saved")))
            # Until the mirror has a checkpoint, a restart without one of the disks is refused.
            if fault == "replacement" and not self.mirrored:
                self._await(ranks, "mirrored")
            time.sleep(rng.uniform(0, rng.choice((0.05, 0.4))))
            assert all(rank.poll() in (None, 0) for rank in ranks), "a rank has failed by itself"
            if fault == "cut":
                namespaces.set_link(self._networks[0], "down")
                survivors = ranks
            else:
                survivors = rng.sample(ranks, rng.randrange(2))
                for rank in set(ranks) - set(survivors):
                    rank.kill()
            self.counts["during a save"] += any(self._folder.glob("*/**/unfinished-*"))
            self._see_out(survivors, sends_sigterm)
        namespaces.set_link(self._networks[0], "up")
        self.counts["after the end"] += self.saved == STEPS
        if fault == "replacement":
            shutil.rmtree(self._folder / self._hosts[index := rng.randrange(2)])
            self._hosts[index], self.saved = self._new_host(), self.mirrored
        if fault == "swap" or (fault == "replacement" and rng.random() < 0.5):
            self._host_of_rank.reverse()
        self.counts[fault] += 1

    def _see_out(self, survivors, sends_sigterm):
        began = time.monotonic()
        for rank in survivors if sends_sigterm else ():
            rank.terminate()
        for rank in survivors:
            rank.wait(_SECONDS_TO_EXIT)
            self.counts["survivors"] += 1
        key = "after SIGTERM" if sends_sigterm else "after a timeout"
        self.counts[key] = max(self.counts[key], time.monotonic() - began)

    def _await(self, ranks, word):
        """Wait until both ranks have reported `word`, or one has exited."""
        deadline = time.monotonic() + 120
        while not all(word in self._log(rank, "out").read_text() for rank in (0, 1)):
            if any(rank.poll() is not None for rank in ranks):
                return
            assert time.monotonic() < deadline, f"the job has not {word}"
            time.sleep(0.005)

    def _log(self, rank, kind):
        return self._folder / f"{rank}.{kind}"

    @contextlib.contextmanager
    def _job(self, timeout):
        """Start a job with random settings. Afterwards, check what its ranks have reported."""
        shared = self._settings(timeout)
        try:
            with contextlib.ExitStack() as stack:
                ranks = []
                for rank in (0, 1):
                    ranks.append(stack.enter_context(self._start(rank, shared)))
                    stack.callback(ranks[-1].kill)
                yield ranks
            self._check([rank.returncode for rank in ranks])
        except BaseException as error:
            error.add_note(f"The settings were {shared}.")
            for rank, kind in itertools.product((0, 1), ("out", "err")):
                error.add_note(f"Rank {rank}:\n{self._log(rank, kind).read_text()[-3000:]}")
            raise

    def _settings(self, timeout):
        rng, lines = self._rng, map("{} {}\n".format, namespaces.ADDRESSES, self._hosts)
        (self._folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(lines))
        return {
            "address": self._hosts[self._host_of_rank[0]],
            "port": rng.randrange(20_000, 30_000),
            "run": str(self._folder / "scratch/run"),
            "mirror": str(self._folder / "mirror"),
            "steps": STEPS,
            "timeout": timeout,
            "max_to_keep": rng.randint(1, 2),
            "every": rng.randrange(3),
            "mirror_every": rng.randint(1, 4),
            "blocking": rng.random() < 0.5,
            "incremental": rng.random() < 0.3,
        }

    def _start(self, rank, shared):
        folder, index = self._folder, self._host_of_rank[rank]
        name = self._hosts[index]
        mounts = {"/etc/hosts": str(folder / "hosts"), str(folder / "scratch"): str(folder / name)}
        own = {"rank": rank, "network": self._networks[index], "host_name": name, "mounts": mounts}
        arguments = "-c", "from torture.host_job import main; main()", json.dumps(shared | own)
        with self._log(rank, "out").open("w") as out, self._log(rank, "err").open("w") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            return processes.start(*arguments, preload=processes.TORCH, **streams)

    def _check(self, statuses):
        floor, saves = max(self.saved, self.mirrored), set()
        for rank, status in enumerate(statuses):
            step_reached = 0
            for word, number, digest in map(
                str.split, self._log(rank, "out").read_text().splitlines()
            ):
                step = int(number)
                if word in ("resumed", "trained"):
                    assert step >= floor, f"resumed from {step} after {floor} was acknowledged"
                    expected, step_reached = self._digests.setdefault((rank, step), digest), step
                    assert digest == expected, f"rank {rank} has other bits at step {step}"
                elif word == "saved":
                    saves.add(step)
                elif word == "mirrored":
                    self.mirrored = max(self.mirrored, step)
            # These statuses promise that the last step is in the mirror too.
            if status in (0, _SAVED_AFTER_SIGTERM):
                self.mirrored = max(self.mirrored, step_reached)
        self.saved = max(self.saved, self.mirrored, *saves)
        self.counts["saves"] += len(saves)


def run(folder, count, rng):
    if not namespaces.are_allowed():
        return "skipped, since no namespace can be created here"
    digests, totals, slowest = {}, Counter(), Counter()
    faults = [FAULTS[index % len(FAULTS)] for index in range(count)]
    rng.shuffle(faults)
    runs = [faults[at : at + FAULTS_IN_A_RUN] for at in range(0, count, FAULTS_IN_A_RUN)]
    with namespaces.two_networks() as networks:
        for its_faults in [[], *runs]:  # The first run is the unbroken one.
            cluster = _Cluster(folder / "cluster", networks, digests, rng)
            for fault in its_faults:
                cluster.suffer(fault)
            cluster.finish()
            assert len(digests) == 2 * (STEPS + 1)
            totals, slowest = totals + cluster.counts, slowest | cluster.counts
            shutil.rmtree(folder / "cluster")
    return (
        f"{len(runs):,} runs with {totals['kill']:,} kills, {totals['cut']:,} cut links, "
        f"{totals['swap']:,} swaps and {totals['replacement']:,} replaced hosts, "
        f"{totals['during a save']:,} of them with a save or a copy unfinished and "
        f"{totals['after the end']:,} after the run's last save; "
        f"{totals['saves']:,} saves acknowledged, none lost, and each step had the unbroken run's "
        f"bits; {totals['survivors']:,} survivors exited, within {slowest['after SIGTERM']:.0f} s "
        f"of SIGTERM, or within {slowest['after a timeout']:.0f} s with timeout={_SHORT_TIMEOUT}"
    )
