"""The names in a checkpoint's folder. All but the manifest's carry the id of their save."""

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
# What file browsers and NFS leave in folders unasked.
_NOISE = re.compile(r"\.DS_Store|Thumbs\.db|desktop\.ini|\._.*|\.nfs[0-9a-f]+")


def data(save_id: str, index: int, rank: int = 0) -> str:
    """A data file."""
    return f"data-{save_id}-{rank or ''}{index:05d}.safetensors"


def is_data(name: str) -> bool:
    """Whether a name of ours is a data file's."""
    return name.startswith("data-")


def table(save_id: str, rank: int) -> str:
    """The chunk table of one rank."""
    return f"chunks-{save_id}-{rank}.json"


def graph(save_id: str, rank: int) -> str:
    """The object graph of a rank that has another than the first."""
    return f"graph-{save_id}-{rank}.json"


def temp_manifest(save_id: str) -> str:
    """The manifest before it is published."""
    return f"manifest-{save_id}.tmp"


def marker(save_id: str) -> str:
    """The file that says that a save is being written or deleted."""
    return f"unfinished-{save_id}"


def flag(save_id: str) -> str:
    """The file that says that a save was found damaged, and why."""
    return f"damaged-{save_id}.txt"


def copy_lease(save_id: str, lease_id: str) -> str:
    """The file that dates a copy's marker, since the save's own id may be old."""
    return f"copying-{save_id}-{lease_id}"


def deletion_lease(save_id: str, lease_id: str) -> str:
    """The marker that a deletion holds until it has removed the manifest."""
    return f"deleting-{save_id}-{lease_id}"


def leases(
    names: list[str], kind: str | tuple[str, ...] = ("copying-", "deleting-")
) -> dict[str, str]:
    """Among names of ours, the leases of copies and deletions, each with its id."""
    return {name: name.rpartition("-")[2] for name in names if name.startswith(kind)}


def pins(names: list[str]) -> frozenset[str]:
    """The pins among a folder's names. They outlast a save that replaces the checkpoint."""
    return frozenset(filter(_PIN.fullmatch, names))


def part(save_id: str, disk: int, total: int) -> str:
    """The file that says that a folder has the files of only one of several disks."""
    return f"part-{save_id}-{disk}-of-{total}"


def parts_in(names: list[str]) -> dict[int, int]:
    """From the names of one save, the disks whose files they are, each with the number of disks."""
    notes = (name.split("-") for name in names if name.startswith("part-"))
    return {int(disk): int(total) for _, _, disk, _, total in notes}


def lacks_parts(parts: dict[int, int]) -> bool:
    """Whether some disks' files, as from `parts_in`, are not the whole checkpoint."""
    return len(parts) < max(parts.values(), default=0)


def by_save(names: list[str]) -> dict[str, list[str]]:
    """Sort the names that are ours under their save ids."""
    found: dict[str, list[str]] = {}
    for name in sorted(names):
        if own := _OWN.fullmatch(name):
            found.setdefault(own[own.lastindex or 0], []).append(name)
    return found


def foreign(names: list[str]) -> list[str]:
    """The names that somebody else put there."""
    return sorted(n for n in names if not any(kind.fullmatch(n) for kind in (_OWN, _PIN, _NOISE)))
