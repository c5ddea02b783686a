"""Kill, corrupt, fill up and fuzz. Name trials as `kills=50` to run just those, so many times."""

import argparse
import logging
import random
import tempfile
import warnings
from functools import partial
from pathlib import Path

from torture import (
    damage,
    full_disk,
    fuzz,
    hosts,
    kills,
    lost_runs,
    mirrors,
    power_cuts,
    shared_folders,
)

TRIALS = {
    "kills": (kills.run, 1_000),
    "lost-runs": (lost_runs.run, 1_000),
    "shared-folders": (shared_folders.run, 2_000),
    "power-cuts": (power_cuts.run, 180),
    "mirrors": (mirrors.run, 200),
    "hosts": (hosts.run, 60),
    "damage": (damage.run, 10_000),
    "full-disk": (full_disk.run, 20),
    "mutations": (fuzz.run_seeded, 10_000),
    "atheris": (fuzz.run_guided, 20_000),
    "format-mutations": (partial(fuzz.run_seeded, target="foreign"), 10_000),
    "format-atheris": (partial(fuzz.run_guided, target="foreign"), 10_000),
}


def main():
    parser = argparse.ArgumentParser(prog="torture", description=__doc__)
    parser.add_argument("trials", nargs="*", default=list(TRIALS), help=", ".join(TRIALS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", default=None, help="a folder on the disk to try")
    args = parser.parse_args()
    warnings.simplefilter("error")
    logging.getLogger("keepstep").setLevel(logging.ERROR)  # Many trials meet several runs.
    for trial in args.trials:
        name, _, count = trial.partition("=")
        if name not in TRIALS:
            parser.error(f"there is no trial called {name!r}")
        run, default = TRIALS[name]
        with tempfile.TemporaryDirectory(prefix="torture-", dir=args.folder) as folder:
            print(
                f"{name}: {run(Path(folder), int(count or default), random.Random(args.seed))}",
                flush=True,
            )


if __name__ == "__main__":
    main()
