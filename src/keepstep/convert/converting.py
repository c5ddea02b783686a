"""Converting one checkpoint or averaging several, a chunk at a time to limit memory use."""

import threading
from collections.abc import Sequence
from functools import partial

import numpy as np

from keepstep.convert import items
from keepstep.convert.items import BoxReader
from keepstep.convert.reshaping import Reshaped
from keepstep.formats import table
from keepstep.manifest import columns, dtypes
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import ArrayInfo, Body, Box
from keepstep.match.mismatch import refuse_unmarked_shards, spec
from keepstep.options import CheckpointOptions
from keepstep.runtime.errors import MismatchError, listed
from keepstep.runtime.walking import walking
from keepstep.runtime.warnings import warn
from keepstep.saving.capturing import Captured
from keepstep.saving.queue import SaveQueue
from keepstep.saving.request import Destination, SaveRequest
from keepstep.storage import thread_pool
from keepstep.storage.locate import locate

# Enough threads to read, compute and write at the same time. More would use more memory, since each
# holds a chunk and the blocks that it fills.
_THREADS = 3

_Parts = list[tuple[BoxReader, int]]


def write_mean(
    inputs: Sequence[Reshaped], path: str, options: CheckpointOptions, cast: str | None = None
) -> tuple[Body, list[str]]:
    """Save the mean of the inputs. Values that cannot be averaged come from the last input.

    Args:
        inputs: Graphs that have the same floating-point arrays.
        path: Where to save.
        options: How to save.
        cast: The dtype for floating-point arrays. Scalars are not cast, since they are often
            counters.

    Returns:
        The graph that was saved, and the paths of the values that the format could not hold.
    """
    last = inputs[-1]
    # Only keepstep's format holds columns, and those of two checkpoints need not line up.
    if len(inputs) > 1 or not table.writable(options.format).native:
        for one in inputs:
            one.expand()
    with walking():
        body, sources = last.compact()
    readers = [BoxReader(one.stored) for one in inputs]
    refuse_unmarked_shards(last.stored.graph, sources, last.stored.path)
    partners = [_partners(one, last) for one in inputs[:-1]]
    for one, found in zip(inputs, partners, strict=False):
        refuse_unmarked_shards(one.stored.graph, found.values(), one.stored.path)
    mixer, payloads, left_out = _Mixer(), list[Payload](), list(last.unreadable)
    for info, source in zip(body.arrays, sources, strict=True):
        parts = [(readers[-1], source)]
        if _is_averaged(info, info.key):
            parts[:0] = [(r, found[source]) for r, found in zip(readers, partners, strict=False)]
        if cast not in (None, info.dtype) and _is_cast(info):
            info.dtype = str(cast)
        elif len(parts) == 1:
            payloads.append(partial(last.stored.read_box, source))
            continue
        payloads.append(partial(mixer.fill, info, parts))
    for one in inputs:
        one.stored.check_files()
    head = last.stored.head
    metrics = {name: float(value) for name, value in head.metrics.items()}
    request = SaveRequest(
        Destination(*locate(path, options, is_written=True)),
        options,
        save_counter=head.save_counter,
        step=head.step,
        metrics=metrics if len(inputs) == 1 else {},
        restored_order=max(one.stored.head.order for one in inputs),
    )
    request.divergence.record(head, last.stored.graph.arrays)
    with thread_pool.at_most(_THREADS):
        SaveQueue().save(Captured(body, payloads, left_out.extend), request)
    if overflowed := sorted(mixer.overflowed):
        message = f"Values of {listed(overflowed)} were too large for {cast}."
        warn("cast-overflow", message, paths=overflowed)
    return body, left_out


def _is_cast(info: ArrayInfo) -> bool:
    """Whether an array is floating-point, and neither a scalar nor a column of scalars."""
    is_column = info.origin.startswith(columns.PREFIX)
    value_shape = info.shape[1:] if is_column else info.shape
    return bool(value_shape) and dtypes.get(info.dtype).floating


def _is_averaged(info: ArrayInfo, path: str) -> bool:
    """Whether an array is averaged: it is floating-point or complex, and not a scalar `step`."""
    counts = not info.shape and path.replace(".", "/").rpartition("/")[2] == "step"
    return not counts and (
        dtypes.get(info.dtype).floating or info.dtype in ("complex64", "complex128")
    )


def _partners(one: Reshaped, last: Reshaped) -> dict[int, int]:
    """Map the index of each averaged array in `last` to the index of the same array in `one`.

    Raises `MismatchError` if the two do not have the same arrays to average.
    """
    ours, theirs = _averaged(last), _averaged(one)
    pairs = items.pair(ours, theirs)
    paired = [item for item in ours if item.path in pairs]
    problems = [
        f"{item.path} is only in {owner.stored.path}"
        for owner, left in (
            (last, items.unpaired(ours, paired)),
            (one, items.unpaired(theirs, list(pairs.values()))),
        )
        for item in left
    ]
    found = {}
    for item in paired:
        index, other = item.array or 0, pairs[item.path].array or 0
        a, b = one.stored.graph.arrays[other], last.stored.graph.arrays[index]
        found[index] = other
        if a.shape != b.shape or dtypes.get(a.dtype).floating != dtypes.get(b.dtype).floating:
            problems.append(f"{item.path} is {spec(a.dtype, a.shape)} and {spec(b.dtype, b.shape)}")
    if problems:
        raise MismatchError(
            f"Cannot average {one.stored.path} with {last.stored.path}: {listed(problems, 5)}. "
            "Select a part that they share."
        )
    return found


def _averaged(one: Reshaped) -> list[items.Item]:
    """Return the items of a checkpoint that are arrays to average."""
    graph = one.graph()
    return [
        item
        for item in items.items(graph, one.root)
        if item.array is not None and _is_averaged(graph.arrays[item.array], item.path)
    ]


class _Mixer:
    """Averages and casts the output arrays, one slice at a time to limit memory use.

    `overflowed` collects the keys of the arrays in which a cast made finite values non-finite.
    """

    def __init__(self) -> None:
        self.overflowed: set[str] = set()
        self._lock = threading.Lock()

    def fill(self, info: ArrayInfo, parts: _Parts, box: Box, out: memoryview) -> None:
        """Write the slice `box` of the output array `info` into `out`.

        `parts` has a reader and an array index for each input to average.
        """
        target = dtypes.view(out, info.dtype, (-1,))
        with self._lock, np.errstate(all="ignore"):
            if len(parts) == 1:
                values = parts[0][0].elements(parts[0][1], box)
            else:
                values = np.zeros(len(target), complex if target.dtype.kind == "c" else float)
                for reader, array in parts:
                    for at, window in items.windows(reader.elements(array, box)):
                        values[at] += window.astype(values.dtype) / len(parts)
            for at, window in items.windows(values):
                # Some pairs of small float dtypes cannot be converted directly, but all of them fit
                # in a float32.
                target[at] = window if window.itemsize > 2 else window.astype(np.float32)
                if np.count_nonzero(np.isfinite(target[at])) < np.count_nonzero(
                    np.isfinite(window)
                ):
                    self.overflowed.add(info.key)
