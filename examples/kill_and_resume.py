"""What the examples share: the data, and the proof that a killed run ends as an unbroken one."""

import os
import signal
import subprocess
import sys
import tempfile

import numpy as np


def digits():
    """640 made-up images of 8 x 8 pixels: one pattern for each of ten classes, with noise."""
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=640, dtype="int32")
    images = rng.random((10, 64))[labels] + rng.normal(0, 0.3, (640, 64))
    return images.astype("float32"), labels


def prove(train, kill_at):
    """`train(folder, tick)` calls `tick(step)` after each step, and returns the final weights."""

    def killer(step):
        if step == kill_at:
            print(f"SIGKILL at step {step}", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    if len(sys.argv) > 1:
        train(sys.argv[1], killer)
        return
    with tempfile.TemporaryDirectory() as folder:
        killed = subprocess.run([sys.executable, sys.argv[0], f"{folder}/broken"])
        assert killed.returncode == -signal.SIGKILL
        steps = []
        resumed = train(f"{folder}/broken", steps.append)
        print(f"Resumed with step {steps[0]}, and finished at {steps[-1]}")
        unbroken = train(f"{folder}/unbroken", lambda step: None)
    pairs = zip(resumed, unbroken, strict=True)
    if not all(np.asarray(a).tobytes() == np.asarray(b).tobytes() for a, b in pairs):
        sys.exit("The runs differ.")
    print("Equal to an unbroken run, bit for bit.")
