"""Time keepstep beside its peers. Needs Linux, about 14 GiB of memory and 4 GiB of disk."""

import argparse
import logging
import os
import subprocess
import sys
import tempfile

from benchmarks import (
    extras,
    formats,
    frameworks,
    large_job,
    loader,
    loading,
    lost,
    mirror,
    optimizers,
    peers_files,
    probes,
    ranks,
    replay,
    run_loop,
    snapshots,
    threshold,
    trainer,
    untracked_state,
    workloads,
)
from benchmarks.compare import compare
from benchmarks.contenders import PEERS
from benchmarks.imports import imports

PARTS = {
    "lost": lost.lost,
    "large": lambda *args: compare("large", workloads.large(), *args),
    "many": lambda *args: compare("many", workloads.many(), *args),
    "cold": loading.cold,
    "incremental": extras.incremental,
    "buffers": extras.buffers,
    "dense": extras.dense,
    "mirror": mirror.cost,
    "memory": extras.memory,
    "scaling": extras.scaling,
    "replay": replay.beside_pickle,
    "formats": formats.reading,
    "files": peers_files.reading,
    "command": formats.command,
    "jax": frameworks.jax,
    "tensorflow": frameworks.tensorflow,
    "sharded": ranks.sharded,
    "polling": ranks.polling,
    "finite": extras.finite_check,
    "untracked": untracked_state.cost,
    "probes": probes.cost,
    "run": run_loop.cost,
    "threshold": threshold.errors,
    "loader": loader.cost,
    "trainer": trainer.cost,
    "commit": ranks.commit,
    "large-job": large_job.opening,
    "adam": optimizers.adam,
    "tensorflow-optimizers": optimizers.tensorflow,
    "snapshots": snapshots.snapshots,
    "imports": imports,
}


def main():
    parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, help="by default 7 for large and many, and else 3")
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    args = parser.parse_args()
    if len(args.parts) > 1:
        for part in args.parts:  # A process each, so that none inherits another's memory.
            subprocess.run(
                [sys.executable, "-m", "benchmarks", *sys.argv[1:], "--parts", part], check=True
            )
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=args.folder) as folder:
        peers = [PEERS[name] for name in args.peers]
        rounds = args.rounds or (7 if args.parts[0] in ("large", "many") else 3)
        PARTS[args.parts[0]](peers, os.path.abspath(os.path.join(folder, "work")), rounds)


if __name__ == "__main__":
    main()
