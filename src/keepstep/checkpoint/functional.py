"""`save` and `load`, which work on a tree of values without a `Checkpoint` object."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from keepstep import job, tf_spellings
from keepstep.adapters.execution_modes import never_traced, traced_as_op
from keepstep.checks import create_checks
from keepstep.graph import registry
from keepstep.graph.adapter import ArrayAdapter
from keepstep.graph.capture import Capture
from keepstep.graph.copies import blank_copy
from keepstep.match.rules import Rules
from keepstep.options import CheckpointOptions
from keepstep.restoring import opening, pipeline, rerooting
from keepstep.runtime.errors import UnsupportedError
from keepstep.saving.queue import SaveQueue
from keepstep.saving.request import Destination, SaveRequest
from keepstep.storage.locate import Location, locate


@traced_as_op(lambda path, tree, **_: tree)
def save(
    path: Location,
    tree: object,
    *,
    metadata: Mapping[Any, object] | None = None,
    options: CheckpointOptions | None = None,
) -> str:
    """Save anything that keepstep can track, and return the absolute path once it is durable.

    Args:
        path: A folder that does not exist yet, or a checkpoint to replace.
        tree: A model, an optimizer, an array or a plain value, alone or nested in containers.
        metadata: Plain values to store beside the tree. See `Reader.metadata`.
        options: Rarely needed settings, such as the format.

    Raises:
        UnsupportedError: An object cannot be tracked. Nothing was written.
        OSError: Writing failed, or the path holds something other than a checkpoint.

    Examples:
        >>> keepstep.save("runs/final", {"model": torch.nn.Linear(2, 2), "step": 100})
        '.../runs/final'
    """
    destination = Destination(*locate(path, options, is_written=True))
    checks = create_checks(per_manager=False)
    return save_tree(destination, tree, options, metadata=metadata, checks=checks)


def save_tree(
    destination: Destination, tree: object, options: CheckpointOptions | None, **request: Any
) -> str:
    """Like `save`, but takes any field of `SaveRequest`, such as `step` and `metrics`."""
    save_request = SaveRequest(destination, options, **request)
    SaveQueue().save(tree, save_request)
    return save_request.path


@never_traced
def load(
    path: Location,
    *,
    like: object = None,
    select: str | None = None,
    framework: str | None = "numpy",
    device: object = None,
    rank: int | None = None,
    cast: bool = False,
    options: CheckpointOptions | None = None,
) -> Any:
    """Read a checkpoint into a new tree.

    Args:
        path: A checkpoint, or a run folder for its latest checkpoint.
        like: A template whose types, devices and layout the result gets. The template is not
            changed, and may omit parts of what was saved. Without it, modules, dataclasses and
            named tuples are returned as dicts, and enum members as their values.
        select: A path, such as `"model/encoder"`. Only the values under it are read and returned.
            For a trainer's folder, the default is the weights, and `"."` selects everything.
        framework: Without `like`, the kind of array to create: `"numpy"`, `"torch"`, `"jax"` or
            `"tensorflow"`. With `None`, each array is of the kind that was saved.
        device: Without `like`, the device for those arrays.
        rank: For a checkpoint from several ranks, the rank whose values to read where they
            differed.
        cast: With `like`, convert floating-point values to the template's dtypes.
        options: Rarely needed settings.

    Raises:
        NotFoundError: There is no checkpoint at the path, or nothing at `select`.
        CorruptError: The checkpoint is damaged.
        MismatchError: The checkpoint does not fit `like`. Or a trainable weight differed between
            ranks and had no mark, and `rank` is not given.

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
    locate(path, options)  # This rejects `None`, for which a restore would do nothing.
    select = (select or "").strip("/")
    view = (
        rerooting.for_path(select)
        if select or like is None
        else rerooting.for_objects(like, Rules())
    )
    # Each rank reads independently, unless all I/O is relayed through rank 0.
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
            pipeline.warn_of_world_size_after_restore(stored, restoration)
            return tree


def list_objects(root: object) -> dict[str, Any]:
    """Every object that a save of `root` would hold, by the first path that leads to it.

    For a TensorFlow 1 template, iterating the result gives the template and the objects, as
    TensorFlow's function of this name does. Use `keys()` for the paths.

    Args:
        root: A `Checkpoint`, or anything that a `Checkpoint` can track.

    Raises:
        UnsupportedError: An object cannot be tracked.

    Examples:
        >>> list(keepstep.list_objects({"model": torch.nn.Linear(2, 2), "step": 0}))
        ['model', 'model/weight', 'model/bias', 'step']
    """
    capture = Capture(listing=True)
    capture.walk(root)
    found = {path: obj for path, obj in (capture.objects or {}).items() if path}
    return tf_spellings.TemplateObjects(root, found) if tf_spellings.is_template(root) else found
