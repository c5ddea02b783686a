"""The recipes in docs/trackers.md, killed and resumed, and read with each tracker's own reader."""

import json
import os
import re
import signal
import time
from subprocess import PIPE, STDOUT

import psutil
import pytest

from tests.support import processes

pytestmark = pytest.mark.slow

PAGE = (processes.ROOT / "docs/trackers.md").read_text()
MODEL, *_recipes = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
RECIPES = dict(zip(["tensorboard", "mlflow", "wandb"], _recipes, strict=True))

# This comes between the model and the recipe. It makes the `Run` save every ten steps and not by
# the clock, and stops in the middle of a step, to be killed. It also refuses network access.
HARNESS = """
import functools, sys, warnings
from keepstep.policies import EverySteps

def refuse_network(event, arguments):
    is_connection = event == "socket.connect" and not isinstance(arguments[1], str)
    if is_connection or event == "socket.getaddrinfo":
        print("Network access:", arguments, file=sys.stderr)
        raise OSError("no network")

def train_step(train_step=train_step):
    loss = train_step()
    if run.step == int(sys.argv[1]):
        run.manager.wait()
        print("stopped", flush=True)
        sys.stdin.read()
    return loss

sys.addaudithook(refuse_network)
warnings.simplefilter("error", keepstep.KeepstepWarning)
keepstep.Run = functools.partial(keepstep.Run, checkpointing={"when": EverySteps(10)})
"""

# Each prints the steps and losses of each of the tracker's runs, by keepstep's id.
READERS = {
    "tensorboard": """
        import json
        from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
        from tensorboard.util.tensor_util import make_ndarray

        logs = EventMultiplexer(tensor_size_guidance={"scalars": 0}).AddRunsFromDirectory("logs")
        row = lambda event: [event.step, make_ndarray(event.tensor_proto).item()]
        print(json.dumps([
            [run, list(map(row, logs.Tensors(run, "loss")))] for run in logs.Reload().Runs()
        ]))
    """,
    "mlflow": """
        import json, mlflow

        client = mlflow.MlflowClient("sqlite:///mlflow.db")
        losses = lambda run: client.get_metric_history(run.info.run_id, "loss")
        print(json.dumps([
            [run.data.tags["keepstep"], [[loss.step, loss.value] for loss in losses(run)]]
            for run in client.search_runs([client.get_experiment_by_name("demo").experiment_id])
        ]))
    """,
    "wandb": """
        import glob, json, subprocess, sys

        runs = {}
        for folder in sorted(glob.glob("wandb/offline-run-*")):
            command = [sys.executable, "-m", "wandb", "leet", "history", "--keys", "loss", folder]
            rows = json.loads(subprocess.check_output(command))["rows"]
            losses = runs.setdefault(folder.split("-", 3)[3], [])
            losses += [[row["_step"], row["loss"]] for row in rows]
        print(json.dumps(list(runs.items())))
    """,
}


class Project:
    """A folder in which one recipe is run."""

    def __init__(self, tracker, folder):
        self.tracker, self.folder = tracker, folder
        (folder / "train.py").write_text(
            f"{MODEL}{HARNESS}{RECIPES[tracker]}print(run.manager.run_id)"
        )
        # The trackers keep settings and logs in the home folder.
        self.env = os.environ | {"HOME": str(folder), "WANDB_MODE": "offline"}
        self.options = {"cwd": folder, "env": self.env, "preload": processes.TORCH}

    def kill_in_step(self, step, *, when=lambda: True):
        pipes = {"stdin": PIPE, "stdout": PIPE, "stderr": STDOUT}
        with processes.start("train.py", step, **pipes, **self.options) as job:
            try:
                printed = ""
                while (line := job.stdout.readline()) != "stopped\n":
                    assert line, printed
                    printed += line
                helpers = psutil.Process(job.pid).children(recursive=True)
                wait_until(when)
            finally:
                job.kill()
        assert job.returncode == -signal.SIGKILL
        assert "Network access" not in printed
        # W&B's service process ends by itself, soon after the script.
        wait_until(lambda: all(processes.has_ended(helper.pid) for helper in helpers))

    def finish(self):
        done = processes.run("train.py", -1, **self.options)
        assert "Network access" not in done.stderr
        return done.stdout.split()[-1]

    def logged(self):
        done = processes.run_python(READERS[self.tracker], cwd=self.folder, env=self.env)
        return json.loads(done.stdout)


def wait_until(condition):
    while not condition():
        time.sleep(0.05)


@pytest.fixture(scope="module")
def unbroken():
    script = MODEL + "print([[step, train_step()] for step in range(40)])"
    return json.loads(processes.run_python(script, preload=processes.TORCH).stdout)


@pytest.mark.parametrize("tracker", RECIPES)
def test_a_recipe_logs_each_step_once_to_one_run(tracker, unbroken, tmp_path):
    project = Project(tracker, tmp_path)
    project.kill_in_step(17)
    project.kill_in_step(25)
    run_id = project.finish()
    assert project.finish() == run_id
    assert project.logged() == [[run_id, unbroken]]


def test_steps_that_wandb_has_written_are_not_logged_again(unbroken, tmp_path):
    # With its default of 15 seconds, W&B writes nothing before the kills of the test above.
    project = Project("wandb", tmp_path)
    project.env["WANDB_X_TRANSACTION_LOG_FLUSH_INTERVAL"] = "0.05"
    project.kill_in_step(17, when=lambda: project.logged()[0][1] == unbroken[:17])
    run_id = project.finish()
    assert project.logged() == [[run_id, unbroken]]
