"""A data file that is about to be written: its arrays, cut into chunks, with their bytes."""

from dataclasses import dataclass

from keepstep.formats import parts
from keepstep.formats.plan import ArrayData, WritePlan
from keepstep.manifest.schema import Box
from keepstep.storage.contents import Contents


@dataclass(frozen=True)
class FileChunks:
    """The chunks of one data file that is about to be written.

    Attributes:
        members: The indices of the file's arrays, in order.
        arrays: For each chunk, the index of its array.
        boxes: For each chunk, its box within that array, or `None` if it is the whole array.
        contents: The chunks' bytes.
    """

    members: list[int]
    arrays: list[int]
    boxes: list[Box | None]
    contents: Contents


def cut_files(plan: WritePlan, data: ArrayData) -> list[FileChunks]:
    """Split the arrays of each of a plan's files into chunks."""
    files = []
    for position, members in enumerate(plan.files):
        pieces = parts.cut(members, plan.arrays, data.payloads)
        image = None if data.images is None else data.images[position]
        files.append(
            FileChunks(members, pieces.arrays, pieces.boxes, Contents(pieces.parts, image))
        )
    return files
