"""The scripts in `examples/with_run/`, before and after their conversion to `Run`."""

import difflib
import signal

import pytest

from tests.support import processes

FOLDER = processes.ROOT / "examples/with_run"
# For each script: its imports, and an expression for the arrays that it has trained.
SCRIPTS = {
    "nanogpt": (
        processes.TORCH,
        "[*model.state_dict().values(), torch.get_rng_state(),"
        " *(slot for slots in optimizer.state.values() for slot in slots.values())]",
    ),
    "flax": (processes.JAX, "[*jax.tree.leaves(state), jax.random.key_data(key)]"),
}

# It runs a script unchanged, except that a `Run` saves every eight steps and not by the clock.
DRIVER = """
import hashlib, os, runpy, signal, sys, warnings
import numpy as np
import keepstep
from keepstep.policies import EverySteps

script, arrays, last_line = sys.argv[1:]
warnings.simplefilter("error", keepstep.KeepstepWarning)
Run, runs = keepstep.Run, []

def saving_often(*arguments, **named):
    runs.append(Run(*arguments, checkpointing={"when": EverySteps(8)}, **named))
    return runs[0]

def print_or_die(line):
    print(line, flush=True)
    if line.startswith(last_line):
        runs[0].manager.wait()
        os.kill(os.getpid(), signal.SIGKILL)

keepstep.Run = saving_often
variables = runpy.run_path(script, {"print": print_or_die}, "__main__")
for run in runs:
    variables |= vars(run.manager.checkpoint)
    print("verdict", run.manager.resume_check.verdict, file=sys.stderr)
data = b"".join(np.asarray(array).tobytes() for array in eval(arrays, variables))
print(len(data), hashlib.sha256(data).hexdigest())
"""


@pytest.mark.parametrize(("name", "added", "changed"), [("nanogpt", 1, 4), ("flax", 2, 3)])
def test_a_conversion_touches_few_lines(name, added, changed):
    before, after = (
        list(filter(None, (FOLDER / f"{name}_{version}.py").read_text().splitlines()))
        for version in ("before", "after")
    )
    marks = [line[0] for line in difflib.ndiff(before, after)]
    assert (marks.count("+") - marks.count("-"), marks.count("-")) == (added, changed)


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_converted_script_is_killed_and_ends_on_the_plain_scripts_bits(name, tmp_path):
    preload, arrays = SCRIPTS[name]

    def start(version, last_line="never", status=0):
        arguments = FOLDER / f"{name}_{version}.py", arrays, last_line
        done = processes.run_python(
            DRIVER, *arguments, cwd=tmp_path, preload=preload, status=status
        )
        assert "Warning" not in done.stderr
        return done.stdout.splitlines(), done.stderr

    unbroken, _ = start("before")
    # The last checkpoint is that of step 24.
    killed, _ = start("after", "step 30:", -signal.SIGKILL)
    assert killed == unbroken[:4]
    resumed, report = start("after")
    assert resumed == unbroken[3:]
    assert "verdict exact" in report
    finished, _ = start("after")
    assert finished == unbroken[-2:]
