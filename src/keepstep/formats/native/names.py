"""The file names in a checkpoint's folder. All but the manifest and pins contain a save id."""

import re

from keepstep.formats.entries import PIN
from keepstep.formats.leases import ID_PATTERN as _ID

MANIFEST = "manifest.json"

_OWN = re.compile(
    rf"data-({_ID})-[0-9]+\.safetensors|(?:chunks|graph)-({_ID})-[0-9]+\.json"
    rf"|manifest-({_ID})\.tmp|unfinished-({_ID})|damaged-({_ID})\.txt"
    rf"|(?:copying|deleting)-({_ID})-{_ID}|part-({_ID})-[0-9]{{1,9}}-of-[0-9]{{1,9}}"
)
_PIN = re.compile(PIN)
# The files that file browsers and NFS create on their own.
_NOISE = re.compile(r"\.DS_Store|Thumbs\.db|desktop\.ini|\._.*|\.nfs[0-9a-f]+")


def data(save_id: str, index: int, rank: int = 0) -> str:
    """Return the name of a data file."""
    return f"data-{save_id}-{rank or ''}{index:05d}.safetensors"


def is_data(name: str) -> bool:
    """Return whether one of keepstep's file names is that of a data file."""
    return name.startswith("data-")


def table(save_id: str, rank: int) -> str:
    """Return the name of the file that lists the locations and checksums of one rank's chunks."""
    return f"chunks-{save_id}-{rank}.json"


def graph(save_id: str, rank: int) -> str:
    """Return the name of the object graph of a rank whose graph differs from rank 0's."""
    return f"graph-{save_id}-{rank}.json"


def temp_manifest(save_id: str) -> str:
    """Return the name that the manifest has until it is published."""
    return f"manifest-{save_id}.tmp"


def marker(save_id: str) -> str:
    """Return the name of the marker, which shows that a save is being written or deleted."""
    return f"unfinished-{save_id}"


def flag(save_id: str) -> str:
    """Return the name of the file that records that a save is damaged, and why."""
    return f"damaged-{save_id}.txt"


def copy_lease(save_id: str, lease_id: str) -> str:
    """Return the name of the file that timestamps a copy, since the save's own id may be old."""
    return f"copying-{save_id}-{lease_id}"


def deletion_lease(save_id: str, lease_id: str) -> str:
    """Return the name of the marker that a deletion holds until it has removed the manifest."""
    return f"deleting-{save_id}-{lease_id}"


def leases(
    names: list[str], kind: str | tuple[str, ...] = ("copying-", "deleting-")
) -> dict[str, str]:
    """Map each lease file among `names` to its lease id. `kind` has the prefixes to look for."""
    return {name: name.rpartition("-")[2] for name in names if name.startswith(kind)}


def pins(names: list[str]) -> frozenset[str]:
    """Return the pins among a folder's names, which protect the checkpoint from pruning.

    Pins survive when the checkpoint is overwritten.
    """
    return frozenset(filter(_PIN.fullmatch, names))


def part(save_id: str, disk: int, total: int) -> str:
    """Return the name of the file that marks a folder as one disk's part of a checkpoint.

    If the hosts share no file system, each of the `total` disks holds only its own ranks' files.
    """
    return f"part-{save_id}-{disk}-of-{total}"


def parts_in(names: list[str]) -> dict[int, int]:
    """Parse the `part` files among one save's names into `{disk number: number of disks}`."""
    fields = (name.split("-") for name in names if name.startswith("part-"))
    return {int(disk): int(total) for _, _, disk, _, total in fields}


def lacks_parts(parts: dict[int, int]) -> bool:
    """Return whether the result of `parts_in` is missing any disk of the checkpoint."""
    return len(parts) < max(parts.values(), default=0)


def by_save(names: list[str]) -> dict[str, list[str]]:
    """Group keepstep's file names by their save id. Other names are ignored."""
    found: dict[str, list[str]] = {}
    for name in sorted(names):
        if own := _OWN.fullmatch(name):
            found.setdefault(own[own.lastindex or 0], []).append(name)
    return found


def foreign(names: list[str]) -> list[str]:
    """Return the names of the files that other programs have created."""
    return sorted(n for n in names if not any(kind.fullmatch(n) for kind in (_OWN, _PIN, _NOISE)))
