"""Saving and loading a tree of values, with no `Checkpoint` to keep."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from keepstep.errors import UnsupportedError
from keepstep.graph import registry
from keepstep.graph.adapter import ArrayAdapter
from keepstep.graph.capture import Capture
from keepstep.graph.copies import blank_copy
from keepstep.match.rules import Rules
from keepstep.options import CheckpointOptions
from keepstep.restoring import opening, pipeline
from keepstep.saving.queue import SaveQueue
from keepstep.saving.request import Destination, SaveRequest
from keepstep.storage.locate import Location, locate


def save(
    path: Location,
    tree: Any,
    *,
    metadata: Mapping[Any, Any] | None = None,
    options: CheckpointOptions | None = None,
) -> str:
    """Save anything that keepstep can track, and return the absolute path once it is durable.

    ```python
    keepstep.save("runs/a/final", {"model": model, "step": 100})
    ```
    """
    request = SaveRequest(Destination(*locate(path, options)), options, metadata)
    SaveQueue().save(tree, request)
    return request.path


def load(
    path: Location,
    *,
    like: Any = None,
    select: str | None = None,
    framework: str | None = "numpy",
    device: Any = None,
    rank: int | None = None,
    options: CheckpointOptions | None = None,
) -> Any:
    """Read a checkpoint into a new tree.

    ```python
    weights = keepstep.load("runs/a", select="model", framework="torch")
    ```

    Args:
        path: A checkpoint, or a run folder for its latest.
        like: A tree whose types, devices and layout the result gets. It is not changed, and
            it may leave out parts of what was saved. Without it, modules, dataclasses and
            named tuples come back as dicts, and members of enums as their values.
        select: A path, such as `"model/encoder"`. Only what is there is read and returned.
        framework: Without `like`, the kind of array to make: `"numpy"`, `"torch"`, `"jax"` or
            `"tensorflow"`. `None` makes each of the kind that was saved.
        device: Without `like`, the device for those arrays.
        rank: Of a save by several ranks, the one whose values to read where they differed.
        options: Rarely needed settings.
    """
    if like is not None and device is not None:
        raise ValueError("Pass like= or device=, not both: arrays are placed as those of like are.")
    if device is not None and framework == "numpy" and str(device) != "cpu":
        raise ValueError(f"NumPy arrays cannot be on {device}. Pass framework='torch' too.")
    if framework is not None and (
        "." in framework or not isinstance(registry.named(framework), ArrayAdapter)
    ):
        raise UnsupportedError(
            f"Unknown framework {framework!r}. Use 'numpy', 'torch', 'jax' or 'tensorflow'."
        )
    locate(path, options)  # Refuses `None`, which would mean restoring nothing.
    select = (select or "").strip("/")
    rules = Rules(rename={"": select} if select else None)
    # Each rank can read for itself, unless all I/O goes through the first.
    together = bool(options and options.io_device)
    with opening.opened(path, rules, options, together=together, rank=rank) as fetch:
        assert fetch is not None
        with closing(stored := fetch.stored):
            if like is None:
                return pipeline.build(fetch, select, framework, device)
            stored.find(select)
            tree, restoration = pipeline.restore_once(blank_copy(like), fetch, rules)
            pipeline.report_restored(stored, restoration)
            return tree


def list_objects(root: Any) -> dict[str, Any]:
    """Every object that a save of `root` would hold, by the first path that leads to it."""
    capture = Capture(listing=True)
    capture.walk(root)
    return {path: obj for path, obj in (capture.objects or {}).items() if path}
