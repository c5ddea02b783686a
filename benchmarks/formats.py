"""Listing and reading TensorFlow's format beside TensorFlow, and the memory of each command."""

import compileall
import os
import subprocess
import sys
from functools import partial
from statistics import median

import keepstep
from benchmarks import timing, workloads
from benchmarks.contenders import TensorFlow
from benchmarks.tables import table

# The peak of a child is read inside it, since the one that its parent is told includes the fork.
PEAK = """
import atexit, sys
from keepstep.cli import main
status = lambda: open("/proc/self/status").read()
atexit.register(lambda: print(status().partition("VmHWM:")[2].split()[0], file=sys.stderr))
main()
"""
# In a new process, since TensorFlow's allocator would keep its memory from one round to the next.
KEEP_ALL = """
import sys, time, {}
load, began = {}, time.perf_counter()
reader = load(sys.argv[1])
kept = [reader.get_tensor(key) for key in reader.get_variable_to_shape_map()]
print(time.perf_counter() - began)
"""


def _python(*arguments, folder=None):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stderr
    return done


def _timed(action):
    return partial(timing.seconds, action)


def _read_each(load, path):
    reader = load(path)
    for key in reader.get_variable_to_shape_map():
        reader.get_tensor(key)


def _keep_all(name, path):
    return float(_python("-c", KEEP_ALL.format(name.partition(".")[0], name), path).stdout)


def _in_turns(measures, rounds):
    times = {name: [] for name in measures}
    for number in range(rounds):
        for name in list(measures)[:: -1 if number % 2 else 1]:
            times[name].append(measures[name]())
    medians = {name: median(taken) for name, taken in times.items()}
    theirs = list(medians.values())[-1]
    return [[name, taken, f"{taken / theirs:.2f}x"] for name, taken in medians.items()]


def reading(_peers, folder, rounds):
    import tensorflow as tf

    compileall.compile_dir(keepstep.__path__[0], quiet=1)  # As installing it would.
    timing.empty(folder)
    state, theirs = workloads.large(), os.path.join(folder, "theirs")
    native = keepstep.save(os.path.join(folder, "native"), state)
    TensorFlow(state).save(theirs)
    del state
    os.sync()
    listing = "import sys, tensorflow as tf; print(tf.train.list_variables(sys.argv[1]))"
    calls = {
        "`keepstep show`, keepstep's format": ("-m", "keepstep", "show", native),
        "`keepstep show`, TensorFlow's format": ("-m", "keepstep", "show", theirs),
        "`tf.train.list_variables`": ("-c", listing, theirs),
    }
    shows = {name: _timed(partial(_python, *call)) for name, call in calls.items()}
    print(table(["start and list", "seconds", "target 0.1x"], _in_turns(shows, rounds + 2)))
    loads = {
        "keepstep.load_checkpoint": keepstep.load_checkpoint,
        "tensorflow.train.load_checkpoint": tf.train.load_checkpoint,
    }
    each = {f"`{name}`": _timed(partial(_read_each, load, theirs)) for name, load in loads.items()}
    print(table(["read each tensor", "seconds", "target 1x"], _in_turns(each, rounds + 4)))
    kept = {f"`{name}`": partial(_keep_all, name, theirs) for name in loads}
    print(table(["read and keep all", "seconds", "target 1x"], _in_turns(kept, rounds + 4)))


def command(_peers, folder, _rounds):
    timing.empty(folder)
    keepstep.save(os.path.join(folder, "native"), workloads.large())
    calls = [
        "show native --stats",
        "convert native tf --to tensorflow",
        "verify tf",
        "diff native tf",
        "convert tf half.pt --cast float16",
        "convert half.pt half.safetensors",
        "average native tf half.safetensors -o mean",
    ]
    rows, peaks = [], []
    for call in calls:
        run = partial(_python, "-c", PEAK, *call.split(), folder=folder)
        taken = timing.seconds(lambda run=run: peaks.append(run().stderr.split()[-1]))
        rows.append([f"`{call}`", taken, int(peaks[-1]) >> 10])
    print(table(["keepstep", "seconds", "peak MiB"], rows))
    print("The target is the largest array (147 MiB) for each input, plus 256 MiB.\n")
