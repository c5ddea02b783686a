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
from tests.support.command import keepstep_command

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
    checked: dict

    @property
    def differs(self):
        return self.resumed.digest != self.unbroken.digest

    @property
    def warnings(self):
        return self.unbroken.warnings + self.killed.warnings + self.resumed.warnings

    @property
    def resume_report(self):
        """The text of the resumed job's warnings that it differs."""
        return "\n".join(w.message for w in self.resumed.warnings if w.code == "resume-differs")

    def is_named_in(self, text):
        """Whether a text has the removed thing's name, or its last attribute."""
        return bool(re.search(rf"\b{re.escape(self.removed.rpartition('.')[2])}\b", text))

    @property
    def is_warned_of_early(self):
        return any(self.is_named_in(warning.message) for warning in self.killed.warnings)


def table_row(results):
    """A script's row in docs/reliability.md. The first result is that of the intact script."""
    differing = [result for result in results[1:] if result.differs]
    return [
        len(results) - 1,
        len(differing),
        sum(result.is_warned_of_early for result in differing),
        sum(bool(result.resume_report) for result in differing),
        sum(result.is_named_in(causes_in(result.resume_report)) for result in differing),
        sum(result.checked["verdict"] == "differs" for result in differing),
    ]


def causes_in(report):
    """The lines of a warning that name causes, without the paths that differ."""
    return "\n".join(line for line in report.splitlines() if line.startswith("- "))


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

    def check(self):
        """Run `keepstep check`, and return its result."""
        arguments = "check", "--json", "--", *self.command("checked")
        done = keepstep_command(*arguments, status=None, cwd=self.folder, env=ENVIRONMENT)
        assert not (self.folder / "checked").exists()
        return json.loads(done.stdout)

    def measure(self):
        return Result(
            self.removed,
            unbroken=self.run("unbroken"),
            killed=self.run("broken", killed_after=self.script.killed_after),
            resumed=self.run("broken"),
            checked=self.check(),
        )
