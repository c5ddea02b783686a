"""Rebuilding a Keras model from the config that is stored beside its values."""

import importlib
import json
from collections.abc import Mapping
from typing import Any

from keepstep import (
    Checkpoint,
    CheckpointOptions,
    CorruptError,
    KeepstepError,
    UnsupportedError,
    list_objects,
)
from keepstep.integrations.common.storage import Location, SavedInfo, SavedTree, Storage
from keepstep.integrations.keras.config_validation import ConfigValidator

_PACKAGES = ("keras", "tf_keras")


def load_model(
    path: Location,
    custom_objects: Mapping[str, object] | None = None,
    *,
    select: str | None = None,
    options: CheckpointOptions | None = None,
) -> Any:
    """Rebuild a model, compiled as it was, with its weights and its optimizer's state.

    No code from the checkpoint is run. Classes and functions come only from Keras itself, from
    `custom_objects` and from Keras's registry.

    Args:
        path: Any checkpoint that holds a Keras model, or a run folder to load its latest one.
        custom_objects: Your own classes and functions, by name.
        select: The model's path, such as `"generator"`, if the checkpoint holds several.
        options: Rarely needed settings.

    Raises:
        UnsupportedError: The model has no config, or its config names a lambda or an unknown class.

    Examples:
        >>> import keras
        >>> from keepstep.integrations.keras import load_model
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> load_model(keepstep.Checkpoint(model=model).write("runs/final")).count_params()
        4
    """
    storage = Storage(options)
    with storage.open(path) as saved:
        if select is not None:
            saved.require(select)
    source, (where, info) = saved.location, _find_model(saved, select)
    if "config" not in info:
        raise UnsupportedError(
            f"The model in {source} was saved without a config: {info.get('no_config')}. Build "
            "it yourself, and restore it with a Checkpoint."
        )
    package, custom = importlib.import_module(str(info["package"])), dict(custom_objects or {})
    try:
        config = json.loads(
            str(info["config"]), object_hook=_ellipsis if package.__name__ == "tf_keras" else None
        )
    except ValueError as error:
        raise CorruptError(f"The model's config in {source} is not JSON: {error}.") from None
    ConfigValidator(package, custom, source).check(config)
    try:
        model = package.saving.deserialize_keras_object(config, custom, safe_mode=True)
    except (TypeError, ValueError) as error:
        if not isinstance(error, KeepstepError):
            error.add_note(f"keepstep was rebuilding the model in {source!r} from its config.")
        raise
    if _enable_lora(model, saved, where) and getattr(model, "optimizer", None):
        with package.utils.custom_object_scope(custom):  # The optimizer has other weights now.
            model.compile_from_config(config["compile_config"])
    # The checkpoint's other objects are ignored. The model's own pending values still reach it.
    rename = {"": where} if where else None
    status = Checkpoint(model).restore(source, rename=rename, options=storage.local.options)
    _check_complete(model, status.expect_partial().pending, where, source)
    return model


def _enable_lora(model: object, saved: SavedTree, where: str) -> bool:
    """Enable LoRA in layers that have it in the checkpoint but not in the config.

    Returns:
        Whether any layer was changed.
    """
    changed = False
    for path, layer in list_objects(model).items():
        if not hasattr(layer, "enable_lora") or getattr(layer, "lora_enabled", True):
            continue
        saved_path = f"{where}/{path}".strip("/")
        if not any(str(key).startswith("lora_") for key in saved.children(saved_path)):
            continue
        try:
            rank, alpha = json.loads(str(saved.info(saved_path)["lora"]))
            layer.enable_lora(rank, lora_alpha=alpha)
        except (KeyError, TypeError, ValueError) as error:
            raise UnsupportedError(
                f"The model in {saved.location} has LoRA at {path}, which cannot be enabled from "
                "its config. Build the model yourself, enable LoRA, and restore it with a "
                "Checkpoint."
            ) from error
        changed = True
    return changed


def _check_complete(model: object, pending: list[str], where: str, source: str) -> None:
    """Raise if one of Keras's own layers has been built without some of its saved variables.

    `pending` has the saved paths that were not restored, `where` is the model's path within the
    checkpoint, and `source` is the checkpoint's location.
    """
    objects = list_objects(model)
    for path in pending:
        if not where or path.startswith(f"{where}/"):
            layer = objects.get(path[len(where) :].strip("/").rpartition("/")[0])
            if type(layer).__module__.startswith("keras.src.layers.") and getattr(
                layer, "built", False
            ):
                raise UnsupportedError(
                    f"The model in {source} has {path}, which its config does not create, as when "
                    "a layer inside another was quantized. Build the model yourself, and restore "
                    "it with a Checkpoint."
                )


def _ellipsis(item: dict[str, object]) -> object:
    """A JSON object hook that turns tf_keras's serialized `...` back into `Ellipsis`."""
    return ... if item == {"class_name": "__ellipsis__"} else item


def _find_model(saved: SavedTree, select: str | None) -> tuple[str, SavedInfo]:
    """Return the path and the saved info of the outermost model, or of the selected one."""
    found = saved.outermost(select or "", lambda info: info.get("package") in _PACKAGES)
    if len(found) != 1:
        remedy = f"Pass select= with one of {sorted(found)}" if found else "Use keepstep.load"
        raise UnsupportedError(
            f"{saved.location} holds {len(found) or 'no'} Keras models. {remedy}."
        )
    return found.popitem()
