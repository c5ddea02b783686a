"""Install keepstep into clean environments outside the checkout, and use it as a user would."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ROUND_TRIP = """
import sys, numpy as np, keepstep
path, options = sys.argv[1], keepstep.CheckpointOptions(sys.argv[2])
ckpt = keepstep.Checkpoint(w=np.zeros(3))
ckpt.restore(keepstep.save(path, {"w": np.arange(3.0)}, options=options)).assert_consumed()
assert ckpt.w.tolist() == [0, 1, 2]
"""


def first_example(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[0]


# What to run with each extra. Keras has no backend of its own, so it gets the smallest.
EXTRAS = {
    "formats": ["-c", ROUND_TRIP, "ckpt", "tensorflow"],
    "cloud": ["-c", ROUND_TRIP, "memory://bucket/ckpt", "keepstep"],
    "torch": ["-c", first_example("README.md")],
    "jax": [ROOT / "examples/resume_jax.py"],
    "keras,jax": [ROOT / "examples/resume_keras.py"],
    "tensorflow": [ROOT / "examples/resume_tensorflow.py"],
    "accelerate": [ROOT / "examples/resume_accelerate.py"],
    "transformers": ["-c", first_example("docs/transformers.md")],
    "lightning": [ROOT / "examples/resume_lightning.py"],
    "sb3": ["-c", first_example("docs/rl.md")],
}


def run(folder, *command):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | {
        "KERAS_BACKEND": "jax"
    }
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")


def check(requirement, *commands):
    with tempfile.TemporaryDirectory() as folder:
        programs = Path(folder, "environment/bin")
        run(folder, sys.executable, "-m", "venv", programs.parent)
        run(
            folder,
            programs / "pip",
            "install",
            "--no-compile",
            "-c",
            ROOT / "constraints.txt",
            requirement,
        )
        for program, *arguments in commands:
            run(folder, programs / program, *arguments)
    print(f"{requirement} works", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bare", action="store_true", help="leave out the extras")
    bare = parser.parse_args().bare
    with tempfile.TemporaryDirectory() as built:
        run(ROOT, sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", built, ROOT)
        (wheel,) = Path(built).glob("*.whl")
        for source in (str(wheel), f"git+{ROOT.as_uri()}"):
            round_trip = ["python", "-c", ROUND_TRIP, "ckpt", "keepstep"]
            check(source, round_trip, ["keepstep", "show", "ckpt"], ["keepstep", "verify", "ckpt"])
        for extra, arguments in {} if bare else EXTRAS.items():
            check(f"{wheel}[{extra}]", ["python", *arguments])


if __name__ == "__main__":
    main()
