"""Running a variant of a script: unbroken, and then killed and resumed in a new process."""

import json
import os
import re
import shutil
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.stacks.corpus import FOLDER
from tests.support import processes

OBSERVER = Path(__file__).with_name("observer.py")
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "KERAS_BACKEND": "tensorflow",
    "JAX_PLATFORMS": "cpu",
}


@dataclass(frozen=True)
class Warned:
    code: str
    paths: tuple[str, ...]
    message: str


@dataclass(frozen=True)
class Job:
    """One start of a script. It has the warnings of all ranks, and no digest if it was killed."""

    steps: int
    digest: str | None
    warnings: list[Warned]
    output: str


@dataclass(frozen=True)
class Result:
    """What happened to a variant. `removed` is `None` for the intact script."""

    removed: str | None
    unbroken: Job
    killed: Job
    resumed: Job

    @property
    def differs(self):
        return self.resumed.digest != self.unbroken.digest

    @property
    def warnings(self):
        return self.unbroken.warnings + self.killed.warnings + self.resumed.warnings

    def is_named_by(self, job):
        """Whether a warning of the job has the removed thing's name, or its last attribute."""
        name = re.escape(self.removed.rpartition(".")[2])
        return any(re.search(rf"\b{name}\b", warning.message) for warning in job.warnings)


def table_row(results):
    """A script's counts, given the results of its intact variant and then of its removals."""
    intact, *removals = results
    differing = [result for result in removals if result.differs]
    return {
        "removals": len(removals),
        "differ": len(differing),
        "reported early": sum(result.is_named_by(result.killed) for result in differing),
        "false alarms": len({(warning.code, warning.paths) for warning in intact.warnings}),
    }


class Variant:
    """A script, intact or without one thing, in a folder of its own."""

    def __init__(self, script, removed, folder):
        self.script, self.removed, self.folder = script, removed, folder
        self.path = folder / script.path.name
        folder.mkdir(parents=True)
        self.path.write_text(script.source(without=removed))
        shutil.copy(FOLDER / "digest.py", folder)

    def command(self, run_folder, *, before=()):
        """The command that trains in a run folder. It expects to start in `self.folder`."""
        python = processes.python_command(self.script.preload, os.environ | ENVIRONMENT)
        command = [*python, *map(str, before), str(self.path), str(self.folder / run_folder)]
        if self.script.ranks == 1:
            return command
        torchrun = [*python, "-m", "torch.distributed.run", f"--nproc-per-node={self.script.ranks}"]
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        return [*torchrun, *meeting, "--monitor-interval=0.02", "--no-python", *command]

    def run(self, run_folder, *, killed_after=0):
        log = self.folder / "events.jsonl"
        log.write_text("")
        observer = OBSERVER, log, self.script.step_method, killed_after
        done = subprocess.run(
            self.command(run_folder, before=observer),
            cwd=self.folder,
            env=os.environ | ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        events = [json.loads(line) for line in log.read_text().splitlines()]
        digests = re.findall(r"^digest (\w+)$", done.stdout, re.MULTILINE)
        if killed_after:
            assert any(event["event"] == "kill" for event in events), done.stdout
            # torchrun exits with 1 when a rank has been killed.
            assert done.returncode == (-signal.SIGKILL if self.script.ranks == 1 else 1)
        else:
            assert (done.returncode, len(digests)) == (0, 1), done.stdout
        warned = [event for event in events if event["event"] == "warning"]
        # A library that replaced `warnings.showwarning` would otherwise hide warnings from the log.
        assert done.stdout.count("KeepstepWarning: ") <= len(warned), done.stdout
        return Job(
            steps=sum(event["event"] == "step" and event["rank"] == 0 for event in events),
            digest=digests[0] if digests else None,
            warnings=[Warned(one["code"], tuple(one["paths"]), one["message"]) for one in warned],
            output=done.stdout,
        )

    def measure(self):
        return Result(
            self.removed,
            unbroken=self.run("unbroken"),
            killed=self.run("broken", killed_after=self.script.killed_after),
            resumed=self.run("broken"),
        )
