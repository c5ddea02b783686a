"""Feed the readers manifests and headers that are wrong, though their checksums are right.

Checksums stop every accident, so this is about files made by a faulty or hostile writer. Such a
file may load, or raise one of keepstep's errors. Any other error is a failure, and so is running
out of the memory that the process is capped to.
"""

import contextlib
import copy
import json
import os
import random
import re
import resource
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path

import xxhash

import keepstep
from tests.support import files
from torture import fuzz_formats
from torture.specimen import specimen

HEADROOM = 1 << 30
ODD_VALUES = [
    *(None, True, 0, 1, -1, 2, 7, 2**31, 2**63 - 1, -(2**63), 2**70, 0.5, "", "x", "../x", "/"),
    *([], {}, [[]], [2**40, 2**40], [0, 2**61], ["array", 0], ["array", 99]),
    *(["node", index] for index in (0, 3, -1)),
    *(["atom", kind, ""] for kind in ("int", "enum", "tuple", "unbuilt", "numpy", "os.system")),
    *("dict", "flat", "list", "tuple", "data", "object", "module", "optimizer", "dataclass"),
    *("set", "random", "numpy.Generator", "U9", "bool"),
]


class Target:
    def __init__(self, folder):
        self.path, self.next = folder / "run/ckpt-1", folder / "next"
        specimen().write(self.path, metadata={"note": [1]})
        self.sound, self.data = files.manifest(self.path), files.data_files(self.path)[0]
        self.sound_data = self.data.read_bytes()
        self.outcomes = Counter()

    def random_input(self, rng):
        return bytes([rng.randrange(2, 8)]) + rng.randbytes(4 * rng.choice([1, 1, 2, 3]))

    def first_inputs(self):
        body = json.dumps(self.sound["body"], separators=(",", ":")).encode()
        seeds = [(self.path / "manifest.json").read_bytes(), body, self.sound_data[:4096], bytes(8)]
        return [bytes([mode]) + data for mode, data in enumerate(seeds)]

    def try_bytes(self, data):
        """The first byte says what the rest is: a manifest, a body, a header, or edits."""
        mode, rest = data[0] % 8 if data else 0, data[1:]
        manifest, contents = copy.deepcopy(self.sound), self.sound_data
        if mode == 2:
            file = manifest["body"]["table"]["files"][0]
            header = rest[: file["header_size"]].ljust(file["header_size"])
            file["header_checksum"] = xxhash.xxh3_128_hexdigest(header)
            contents = header + contents[len(header) :]
        elif mode > 2:
            for at in range(0, min(len(rest) - 3, 16), 4):
                _edit(manifest, *(int.from_bytes(rest[i : i + 2]) for i in (at, at + 2)))
        framed = files.frame(manifest["head"], rest if mode == 1 else manifest["body"])
        (self.path / "manifest.json").write_bytes(rest if mode == 0 else framed)
        self.data.write_bytes(contents)
        for read in (self._load, self._inspect, self._restore, self._carry):
            try:
                read()
                self.outcomes["loaded"] += 1
            except keepstep.KeepstepError as error:
                self.outcomes[type(error).__name__] += 1

    def _load(self):
        keepstep.list_checkpoints(self.path.parent)
        keepstep.load(self.path)

    def _inspect(self):
        with keepstep.load_checkpoint(self.path) as reader:
            reader.verify()
            repr((reader.metadata, reader.metrics, reader.get_variable_to_dtype_map()))
            for key in reader.keys():  # noqa: SIM118
                reader.get_tensor(key)

    def _restore(self):
        repr(specimen().restore(self.path, partial=True, cast=True).expect_partial())

    def _carry(self):
        ckpt = keepstep.Checkpoint(grown=None, records=[])
        status = ckpt.restore(self.path, partial=True)
        with contextlib.ExitStack() as stack:
            stack.callback(status.expect_partial)
            ckpt.write(self.next)


def _places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def _edit(manifest, where, how):
    places = [*_places(manifest["head"]), *_places(manifest["body"])]
    holder, key = places[where % len(places)]
    action, choice = how % 8, how // 8
    if action == 0:
        del holder[key]
    elif action == 1 and isinstance(holder[key], int):
        holder[key] += choice % 5 - 2
    elif action < 4:
        other, other_key = places[choice % len(places)]
        holder[key] = copy.deepcopy(other[other_key])
    else:
        holder[key] = copy.deepcopy(ODD_VALUES[choice % len(ODD_VALUES)])


def _capped(name, folder):
    warnings.simplefilter("ignore")
    os.fsync = lambda _: None
    target = {"native": Target, "foreign": fuzz_formats.Target}[name](folder)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + HEADROOM,) * 2)
    return target


def _in_a_child(kind, target, folder, count, rng):
    command = [
        sys.executable,
        "-m",
        "torture.fuzz",
        kind,
        target,
        folder,
        str(count),
        str(rng.randrange(1, 2**31)),
    ]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done


def run_seeded(folder, count, rng, target="native"):
    outcomes = _in_a_child("seeded", target, folder, count, rng).stdout.strip()
    return f"{count:,} edited files; reads ended as {outcomes}"


def run_guided(folder, count, rng, target="native"):
    log = _in_a_child("guided", target, folder, count, rng).stderr
    assert f"Done {count} runs" in log, log[-2000:]
    edges = int(re.findall(r"cov: (\d+)", log)[-1])
    assert edges > 500, "keepstep's code was not instrumented"
    return f"{count:,} inputs reached {edges:,} branches; only keepstep's own errors"


def _seeded(target, folder, count, seed):
    target, rng = _capped(target, folder), random.Random(seed)
    for _ in range(count):
        data = target.random_input(rng)
        try:
            target.try_bytes(data)
        except Exception as error:
            error.add_note(f"The input was {data!r}.")
            raise
    print(dict(target.outcomes))


def _guided(target, folder, count, seed):
    import atheris

    for name, module in list(sys.modules.items()):
        if name.startswith("keepstep"):
            for owner in (module, *(v for v in vars(module).values() if isinstance(v, type))):
                for function in vars(owner).values():
                    if getattr(function, "__module__", None) == name and hasattr(
                        function, "__code__"
                    ):
                        atheris.instrument_func(function)
    target, corpus = _capped(target, folder), folder / "corpus"
    corpus.mkdir()
    for number, data in enumerate(target.first_inputs()):
        (corpus / str(number)).write_bytes(data)
    flags = [f"-runs={count}", f"-seed={seed}", "-timeout=20", f"-artifact_prefix={folder.parent}/"]
    atheris.Setup([sys.argv[0], str(corpus), *flags], target.try_bytes)
    atheris.Fuzz()


if __name__ == "__main__":
    run = {"seeded": _seeded, "guided": _guided}[sys.argv[1]]
    run(sys.argv[2], Path(sys.argv[3]), *map(int, sys.argv[4:]))
