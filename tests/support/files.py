"""Looking at, and damaging, the files of a checkpoint."""

import json
import os
from pathlib import Path

import xxhash

from keepstep.formats import table
from tests.support.history import wait_for_history

# Those that hold any state. A Hugging Face folder needs a model of that library.
FORMATS = [name for name in table.writable_names() if name != "huggingface"]


def data_files(folder):
    return sorted(Path(folder).glob("data-*.safetensors"))


def names(paths):
    return [Path(path).name for path in paths]


def entries(run):
    """The names in a run folder, without its history."""
    return sorted(set(os.listdir(run)) - {".keepstep"})


def snapshot(root):
    """Every file under a folder with its contents, and every folder with `None`.

    Probes are left out, since a step is recorded whether or not its save succeeds.
    """
    wait_for_history()
    found = {}
    for folder, _, files in os.walk(root):
        found[os.path.relpath(folder, root)] = None
        for name in (name for name in files if "-probes-" not in name):
            found[os.path.relpath(Path(folder, name), root)] = Path(folder, name).read_bytes()
    return found


def flip(file, offset, bit=0):
    with open(file, "r+b") as handle:
        handle.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        byte = handle.read(1)[0]
        handle.seek(-1, os.SEEK_CUR)
        handle.write(bytes([byte ^ (1 << bit)]))


def manifest(folder):
    return json.loads(Path(folder, "manifest.json").read_bytes())


def frame(head, body):
    """A manifest with right checksums, made from the specification alone."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    sums = {"body_size": len(body), "body_checksum": xxhash.xxh3_128_hexdigest(body)}
    head = json.dumps(head | sums).encode()
    opening = b'{"format":"keepstep","head_checksum":"%s","head_size":%10d,"head":'
    opening %= (xxhash.xxh3_128_hexdigest(head).encode(), len(head))
    return opening + head + b',"body":' + body + b"}"


def edit_manifest(folder, change):
    """Let `change(head, body)` edit a manifest, and give the result right checksums."""
    parsed = manifest(folder)
    change(parsed["head"], parsed["body"])
    Path(folder, "manifest.json").write_bytes(frame(parsed["head"], parsed["body"]))


def held_under(root):
    """The files under a folder that this process has open or mapped."""
    held = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    held += [line.split(None, 5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
    return [path for path in held if path.startswith(str(root))]


def holds_text(folder, text):
    """Whether any file below a folder has a text in it."""
    found = (file for file in Path(folder).rglob("*") if file.is_file())
    return any(text.encode() in file.read_bytes() for file in found)
