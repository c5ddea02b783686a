"""Every call into transformers and PEFT. `tests/foreign/test_huggingface.py` pins the private ones.

Neither is imported unless the program has a model of theirs.
"""

import contextlib
import functools
import json
import re
from typing import Any

import torch

from keepstep.graph.adapter import RefusedError
from keepstep.graph.registry import lineage

Tensors = dict[str, torch.Tensor]

_TRANSFORMERS, _PEFT = "transformers.modeling_utils.PreTrainedModel", "peft.peft_model.PeftModel"


@functools.lru_cache(maxsize=4096)
def is_model(cls: type) -> bool:
    """Whether a class of module has a `save_pretrained` of either library's."""
    return any(base in (_TRANSFORMERS, _PEFT) for base in lineage(cls))


def is_adapter(model: Any) -> bool:
    """Whether a model is PEFT's."""
    return _PEFT in lineage(type(model))


def on_disk(model: Any, tensors: Tensors) -> Tensors:
    """What a model's library makes of its state dict when it saves that."""
    if is_adapter(model):
        import peft

        if len(model.peft_config) > 1 or model.active_peft_config.is_prompt_learning:
            raise RefusedError("it has several adapters, or learns a prompt")
        [name] = model.peft_config
        resized = _has_other_vocabulary(model)
        return dict(
            peft.get_peft_model_state_dict(model, tensors, name, save_embedding_layers=resized)
        )
    from transformers import modeling_utils

    # Before version 5, the keys on disk are the module's own.
    revert = getattr(modeling_utils, "revert_weight_conversion", lambda _, same: same)
    # A model remembers the names that it was loaded from, and we want those of its kind.
    fresh = object.__new__(type(model))
    vars(fresh).update(vars(model), _weight_conversions=None)
    return dict(revert(fresh, tensors))


def tied_keys(model: Any, tensors: Tensors) -> list[str]:
    """The keys that `from_pretrained` does not look for, if another has the same tensor."""
    from transformers import modeling_utils

    patterns = modeling_utils._get_tied_weight_keys(model)
    return [key for key in tensors if any(re.search(pattern, key) for pattern in patterns)]


def unsaved_keys(model: Any) -> list[str]:
    """The keys that `save_pretrained` leaves out, since the model computes them when it is made."""
    return list(model._keys_to_ignore_on_save or ())


def obsolete_keys(model: Any, keys: list[str]) -> set[str]:
    """Of some keys that a model has no place for, those that `from_pretrained` passes over."""
    if is_adapter(model):
        return set()
    patterns = list(model._keys_to_ignore_on_load_unexpected or ())
    # Older files have these buffers, which the model now works out for itself.
    computed = ("position_ids", "rotary_emb.inv_freq")
    held = [name for name, _ in model.named_buffers()]
    patterns += [re.escape(end) + "$" for end in computed if any(n.endswith(end) for n in held)]
    return {key for key in keys if any(re.search(pattern, key) for pattern in patterns)}


def configs(model: Any) -> dict[str, str]:
    """The text of the files that go beside a model's weights, by their names."""
    if is_adapter(model):
        config = model.active_peft_config.to_dict() | {"inference_mode": True}
        base = type(model.get_base_model())
        if config.get("task_type") is None:
            config["auto_mapping"] = {
                "base_model_class": base.__name__,
                "parent_library": base.__module__,
            }
        return {"adapter_config.json": json.dumps(config, indent=2, sort_keys=True, default=sorted)}
    if getattr(model, "peft_config", None):
        raise RefusedError("adapters have been put into it. Select the PeftModel, or merge them")
    if model._auto_class is not None:
        raise RefusedError("its code has to go with it")
    config = json.loads(model.config.to_json_string())
    config["architectures"] = [type(model).__name__.removeprefix("FSDP")]
    config.pop("transformers_weights", None)
    files = {"config.json": json.dumps(config)}
    if model.can_generate() and model.generation_config is not None:
        generation = json.loads(model.generation_config.to_json_string())
        generation.pop("compile_config", None)
        files["generation_config.json"] = json.dumps(generation, indent=2) + "\n"
    return files


def _has_other_vocabulary(model: Any) -> bool:
    """PEFT would ask the hub. The base model has been loaded, so its config is on this machine."""
    config, name = getattr(model, "config", None), model.active_peft_config.base_model_name_or_path
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if name and config is not None:
            base = type(config).from_pretrained(name, local_files_only=True)
            return bool(base.vocab_size != config.vocab_size)
    return False
