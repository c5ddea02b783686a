"""Flip a bit in a checkpoint or cut a file short, and try every way of reading it."""

import warnings
from collections import Counter

import keepstep
from tests.support import files, runs

SIZE = 1000


def _verify(path):
    with keepstep.load_checkpoint(path) as reader:
        reader.verify()


def _check(run, newest):
    untouched = runs.manager_for(run, size=SIZE).checkpoint
    for read in (untouched.restore, keepstep.load, _verify):
        try:
            read(newest)
        except keepstep.CorruptError:
            continue
        raise AssertionError("a damaged checkpoint was read without an error")
    assert runs.version_of(vars(untouched)) == 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert runs.resume(run, SIZE) == 1
    assert [warning.category for warning in caught] == [keepstep.KeepstepWarning]


def run(folder, count, rng):
    manager, done = runs.manager_for(folder, 2, SIZE), Counter()
    runs.save(manager, 1, 1)
    runs.save(manager, 2, 2)
    newest = folder / "ckpt-2"
    manifest, data = newest / "manifest.json", files.data_files(newest)[0]
    regions = [
        ("manifest", manifest, range(manifest.stat().st_size)),
        ("header", data, range(4096)),
        ("data", data, range(4096, data.stat().st_size)),
    ]
    for _ in range(count):
        region, file, offsets = rng.choice(regions)
        sound, offset, flip = file.read_bytes(), rng.choice(offsets), rng.random() < 0.8
        if flip:
            files.flip(file, offset, rng.randrange(8))
        else:
            file.write_bytes(sound[:offset])
        done[region, "flips" if flip else "cuts"] += 1
        _check(folder, newest)
        file.write_bytes(sound)
    assert runs.resume(folder, SIZE) == 2
    spread = ", ".join(f"{n:,} {region} {kind}" for (region, kind), n in sorted(done.items()))
    return f"{count:,} faults ({spread}); each was refused, changed nothing, and fell back"
