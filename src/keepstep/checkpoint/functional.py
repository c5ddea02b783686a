"""Saving and loading a tree of values, with no `Checkpoint` to keep."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from keepstep import job
from keepstep.adapters.tracing import never_traced
from keepstep.graph import registry
from keepstep.graph.adapter import ArrayAdapter
from keepstep.graph.capture import Capture
from keepstep.graph.copies import blank_copy
from keepstep.match.rules import Rules
from keepstep.options import CheckpointOptions
from keepstep.restoring import opening, pipeline, views
from keepstep.runtime.errors import UnsupportedError
from keepstep.saving.inspecting import GradientCheck
from keepstep.saving.queue import SaveQueue
from keepstep.saving.request import Destination, SaveRequest
from keepstep.storage.locate import Location, locate


@never_traced
def save(
    path: Location,
    tree: Any,
    *,
    metadata: Mapping[Any, Any] | None = None,
    options: CheckpointOptions | None = None,
) -> str:
    """Save anything that keepstep can track, and return the absolute path once it is durable.

    Args:
        path: A folder that does not exist yet, or a checkpoint to replace.
        tree: A model, an optimizer, an array or a plain value, alone or nested in containers.
        metadata: Plain values to store beside it. See `Reader.metadata`.
        options: Rarely needed settings, such as the format.

    Raises:
        UnsupportedError: An object cannot be tracked. Nothing was written.
        OSError: Writing failed, or the path holds something that is no checkpoint.

    Examples:
        >>> keepstep.save("runs/final", {"model": torch.nn.Linear(2, 2), "step": 100})
        '.../runs/final'
    """
    destination = Destination(*locate(path, options))
    return save_tree(destination, tree, options, metadata=metadata, inspectors=(GradientCheck(),))


def save_tree(
    destination: Destination, tree: Any, options: CheckpointOptions | None, **request: Any
) -> str:
    """`save`, with any fields of a `SaveRequest`, such as the step and the metrics."""
    asked = SaveRequest(destination, options, **request)
    SaveQueue().save(tree, asked)
    return asked.path


@never_traced
def load(
    path: Location,
    *,
    like: Any = None,
    select: str | None = None,
    framework: str | None = "numpy",
    device: Any = None,
    rank: int | None = None,
    cast: bool = False,
    options: CheckpointOptions | None = None,
) -> Any:
    """Read a checkpoint into a new tree.

    Args:
        path: A checkpoint, or a run folder for its latest.
        like: A tree whose types, devices and layout the result gets. It is not changed, and
            it may leave out parts of what was saved. Without it, modules, dataclasses and
            named tuples come back as dicts, and members of enums as their values.
        select: A path, such as `"model/encoder"`. Only what is there is read and returned.
            A trainer's folder gives its weights, or the part that is named, or with `"."` all.
        framework: Without `like`, the kind of array to make: `"numpy"`, `"torch"`, `"jax"` or
            `"tensorflow"`. `None` makes each of the kind that was saved.
        device: Without `like`, the device for those arrays.
        rank: Of a save by several ranks, the one whose values to read where they differed.
        cast: With `like`, convert floating-point values to its dtypes.
        options: Rarely needed settings.

    Raises:
        NotFoundError: There is no checkpoint at the path, or nothing at `select`.
        CorruptError: It is damaged.
        MismatchError: It does not fit `like`.

    Examples:
        >>> path = keepstep.save("runs/final", {"model": {"bias": np.ones(2, "f4")}, "step": 100})
        >>> keepstep.load(path, select="model", framework="torch")
        {'bias': tensor([1., 1.])}
    """
    if like is not None and device is not None:
        raise ValueError("Pass like= or device=, not both: arrays are placed as those of like are.")
    if cast and like is None:
        raise ValueError("cast=True converts to the dtypes of like=, so pass that too.")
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
    view = views.for_path(select) if select or like is None else views.for_objects(like, Rules())
    # Each rank can read for itself, unless all I/O goes through the first.
    together = job.is_relayed(options)
    with opening.opened(path, Rules(), options, together=together, rank=rank, view=view) as fetch:
        assert fetch is not None
        with closing(stored := fetch.stored):
            select = stored.selected(select)
            if like is None:
                return pipeline.build(fetch, select, framework, device)
            stored.find(select)
            rules = Rules(rename={"": select} if select else None, cast=cast)
            tree, restoration = pipeline.restore_once(blank_copy(like), fetch, rules)
            pipeline.report_restored(stored, restoration)
            return tree


def list_objects(root: Any) -> dict[str, Any]:
    """Every object that a save of `root` would hold, by the first path that leads to it.

    Args:
        root: A `Checkpoint`, or anything that one can track.

    Raises:
        UnsupportedError: An object cannot be tracked.

    Examples:
        >>> list(keepstep.list_objects({"model": torch.nn.Linear(2, 2), "step": 0}))
        ['model', 'model/weight', 'model/bias', 'step']
    """
    capture = Capture(listing=True)
    capture.walk(root)
    return {path: obj for path, obj in (capture.objects or {}).items() if path}
