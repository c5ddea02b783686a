"""Real processes that get in each other's way: strays, hung jobs, and reused scratch folders.

`tests/support/cluster.py` has the model that each step is checked against.
"""

import random
import shutil
from collections import Counter

from tests.support.cluster import STARTS, Cluster
from tests.support.jobs import Forked, Job

STEPS = 25


def _start(cluster, rng):
    if len(cluster.running) > 2 or (cluster.running and rng.random() < 0.5):
        cluster.kill(rng.choice(cluster.running))
    cluster.start(
        rng.choices(STARTS, (8, 2, 1, 2, 1))[0],
        experiment=int(rng.random() < 0.3),
        node=rng.randrange(2),
        max_to_keep=rng.randint(1, 2),
        has_milestones=rng.random() < 0.7,
        blocking=rng.random() < 0.5,
        incremental=rng.random() < 0.3,
    )


def _request(one, rng):
    return one, rng.choice((0, 1, 1, 2, 3)), rng.random() < 0.85


def _step(cluster, rng):
    action = rng.choices(
        ("start", "save", "race", "die", "rollback", "export", "second", "lose"),
        (4, 8, 2, 2, 2, 1, 1, 0.5),
    )[0]
    if action == "start" or not cluster.running:
        _start(cluster, rng)
        return
    one = rng.choice(cluster.running)
    if action == "save":
        cluster.save(_request(one, rng))
    elif action == "race":
        cluster.counts["races"] += len(cluster.running) > 1
        cluster.save(*(_request(other, rng) for other in cluster.running))
    elif action == "die":
        one.job.send("die_after", rng.randrange(70 if cluster.has_mirrors else 30))()
        cluster.save(_request(one, rng))
        if one in cluster.running:
            cluster.kill(one)
    elif action == "rollback":
        cluster.rollback(one, rng.randrange(4))
    elif action == "export":
        cluster.export(one, rng.choice(("keepstep", "torch")))
    elif action == "second":
        cluster.use_a_second_manager(one, on_same_folder=rng.random() < 0.5)
    else:
        cluster.lose_node(rng.randrange(2))


def trial(folder, seed):
    cluster, rng = Cluster(folder, seed % 2 == 1, Forked), random.Random(seed)
    try:
        for _ in range(STEPS):
            _step(cluster, rng)
            cluster.check()
    except BaseException as error:
        error.add_note(f"This is from the trial with the seed {seed}.")
        raise
    finally:
        cluster.kill_all()
    return cluster.counts


def _import_everything(folder):
    """Or each job would import what it needs by itself, which takes longer than its work."""
    job = Job(folder / "run", None, 1, True, incremental=True)
    job.start("resume", "")
    job.save(1, 1, True)
    job.export(folder / "export", "torch")
    job.rollback(2)


def run(folder, count, rng):
    _import_everything(folder / "imports")
    counts = Counter()
    for _ in range(count):
        counts += trial(folder / "trial", rng.getrandbits(32))
        shutil.rmtree(folder / "trial", ignore_errors=True)
    happened = ", ".join(f"{name} {number:,}" for name, number in sorted(counts.items()))
    return f"{count:,} trials ({happened}); no run lost its newest finite save or a milestone"
