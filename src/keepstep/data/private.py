"""All uses of the private API of Hugging Face `datasets`. Tests in `tests/data/` detect changes."""

from typing import Any

from keepstep.graph.introspection import package_of


def is_hugging_face_stream(dataset: object) -> bool:
    """Return whether `dataset` is a `datasets.IterableDataset`."""
    return package_of(type(dataset)) == "datasets" and hasattr(dataset, "_ex_iterable")


def has_shuffle_buffer(dataset: Any) -> bool:
    """Return whether any stage of a `datasets.IterableDataset` shuffles through a buffer."""
    return _shuffles(dataset._ex_iterable)


def _shuffles(stage: object) -> bool:
    inner = [*getattr(stage, "ex_iterables", ()), getattr(stage, "ex_iterable", None)]
    return hasattr(stage, "buffer_size") or any(map(_shuffles, filter(None, inner)))
