"""`keepstep check` on a trainer's script, which must leave the real run as it is."""

import os
import subprocess

import pytest

from tests.stacks.corpus import TRAINERS
from tests.stacks.harness import ENVIRONMENT
from tests.support import processes
from tests.support.command import keepstep_command

# Neither script resumes unless it is given a path, and each saves only after an epoch.
TRAINER = """
import sys, torch, transformers
from keepstep.integrations.transformers import KeepstepTrainer

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.temperature = 1.0

    def forward(self, x):
        self.temperature *= 1.0 if sys.argv[1] == "intact" else 0.8
        return {"loss": super().forward(x * self.temperature).square().mean()}

torch.manual_seed(0)
args = transformers.TrainingArguments(
    "run", num_train_epochs=4, learning_rate=0.1, save_strategy="epoch", use_cpu=True
)
data = [{"x": row} for row in torch.randn(32, 4)]
KeepstepTrainer(Net(), args, train_dataset=data).train(*sys.argv[2:])
"""
LIGHTNING = """
import os, signal, sys, torch, lightning as L
from keepstep.integrations.lightning import ExactResume, KeepstepIO
from keepstep.proof import files

files._WAIT_SECONDS = 5.0  # A busy machine must still write each probe before the kill.

class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.temperature = torch.nn.Linear(4, 4), 1.0

    def training_step(self, x):
        if self.global_step == int(os.environ.get("KILL_AT", -1)):
            self.trainer.strategy.barrier()
            signal.raise_signal(signal.SIGKILL)
        self.temperature *= 1.0 if sys.argv[1] == "intact" else 0.8
        self.log("loss", loss := self.layer(x * self.temperature).square().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)

L.seed_everything(0)
size = int(os.environ.get("WORLD_SIZE", 1))
exact, saves = ExactResume(), L.pytorch.callbacks.ModelCheckpoint("run", save_last="link")
trainer = L.Trainer(
    max_epochs=4,
    accelerator="cpu",
    devices=size,
    logger=L.pytorch.loggers.CSVLogger("logs", version=0),
    log_every_n_steps=1,
    enable_progress_bar=False,
    plugins=[KeepstepIO()],
    callbacks=[exact, saves],
)
data = torch.utils.data.DataLoader(torch.randn(32 * size, 4), 8, shuffle=True)
trainer.fit(Net(), data, ckpt_path=(sys.argv[2:] or [None])[0])
sys.stdout.write(f"rank {trainer.global_rank}: {exact.resume_check.verdict}\\n")
"""


def command_for(script, folder, ranks=1):
    (folder / "train.py").write_text(script)
    python = processes.python_command(TRAINERS, os.environ | ENVIRONMENT)
    if ranks == 1:
        return [*python, "train.py"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [*python, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting]
    return [*torchrun, "--monitor-interval=0.02", "--no-python", *python, "train.py"]


def run_in(folder, command, **variables):
    environment = os.environ | ENVIRONMENT | variables
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def check_in(folder, command, status):
    return keepstep_command("check", "--", *command, status=status, cwd=folder, env=ENVIRONMENT)


def listing(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("script", "checkpoint", "advice"),
    [
        (TRAINER, "run/checkpoint-16", "trainer.tracked"),
        (LIGHTNING, "run/last.ckpt", "on_save_checkpoint"),
    ],
    ids=["trainer", "lightning"],
)
def test_it_judges_a_script_and_leaves_its_run_alone(script, checkpoint, advice, tmp_path):
    command = command_for(script, tmp_path)
    done = run_in(tmp_path, [*command, "intact"])
    assert done.returncode == 0, done.stderr
    assert (tmp_path / checkpoint).exists()
    before = listing(tmp_path)
    check_in(tmp_path, [*command, "intact", checkpoint], 0)
    report = check_in(tmp_path, [*command, "cooling"], 1).stdout
    assert ".temperature" in report
    assert advice in report
    assert listing(tmp_path) == before


def test_it_asks_for_the_callback_that_a_fit_lacks(tmp_path):
    command = command_for(LIGHTNING.replace("[exact, saves]", "[saves]"), tmp_path)
    assert "needs ExactResume" in check_in(tmp_path, [*command, "intact"], 2).stdout
    assert os.listdir(tmp_path) == ["train.py"]


@pytest.mark.parametrize(("kind", "verdict"), [("intact", "exact"), ("cooling", "differs")])
def test_each_rank_of_a_fit_checks_itself(kind, verdict, tmp_path):
    command = [*command_for(LIGHTNING, tmp_path, ranks=2), kind, "last"]
    assert run_in(tmp_path, command, KILL_AT="7").returncode == 1
    done = run_in(tmp_path, command)
    assert f"rank 0: {verdict}" in done.stdout, done.stderr
    assert f"rank 1: {verdict}" in done.stdout
    if kind == "intact":
        assert "KeepstepWarning" not in done.stderr
        check_in(tmp_path, command, 0)
