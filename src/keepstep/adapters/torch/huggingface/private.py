"""Every call into transformers and PEFT, many of them to private APIs.

`tests/foreign/test_huggingface.py` fails if those change. Neither library is imported unless the
program has one of its models.
"""

import contextlib
import functools
import json
import re
from typing import TYPE_CHECKING, TypeAlias

import torch

from keepstep.graph.adapter import RefusedError
from keepstep.graph.registry import mro_names

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel

Tensors = dict[str, torch.Tensor]
Model: TypeAlias = "PreTrainedModel | PeftModel"

_TRANSFORMERS, _PEFT = "transformers.modeling_utils.PreTrainedModel", "peft.peft_model.PeftModel"


@functools.lru_cache(maxsize=4096)
def is_model(cls: type) -> bool:
    """Whether a module class is a `PreTrainedModel` of transformers or a `PeftModel`."""
    return any(base in (_TRANSFORMERS, _PEFT) for base in mro_names(cls))


def is_adapter(model: object) -> bool:
    """Whether a model is a `PeftModel`."""
    return _PEFT in mro_names(type(model))


def on_disk(model: Model, tensors: Tensors) -> Tensors:
    """Convert a state dict to the one that the model's library would write to disk."""
    if is_adapter(model):
        return _adapter_on_disk(model, tensors)
    from transformers import modeling_utils

    # Before version 5, the keys on disk are the module's own.
    revert = getattr(modeling_utils, "revert_weight_conversion", lambda _, same: same)
    # A model remembers the key names that it was loaded from. A copy that lacks this record uses
    # the standard names of its architecture.
    fresh = object.__new__(type(model))
    vars(fresh).update(vars(model), _weight_conversions=None)
    return dict(revert(fresh, tensors))


def _adapter_on_disk(model: "PeftModel", tensors: Tensors) -> Tensors:
    import peft

    if len(model.peft_config) > 1 or model.active_peft_config.is_prompt_learning:
        raise RefusedError("it has several adapters, or learns a prompt")
    [name] = model.peft_config
    resized = _has_other_vocabulary(model)
    return dict(peft.get_peft_model_state_dict(model, tensors, name, save_embedding_layers=resized))


def tied_keys(model: Model, tensors: Tensors) -> list[str]:
    """Return the keys that `from_pretrained` does not need if another key has the same tensor."""
    from transformers import modeling_utils

    patterns = modeling_utils._get_tied_weight_keys(model)
    return [key for key in tensors if any(re.search(pattern, key) for pattern in patterns)]


def unsaved_keys(model: Model) -> list[str]:
    """Return the keys that `save_pretrained` omits, since the model's constructor computes them."""
    return list(model._keys_to_ignore_on_save or ())


def obsolete_keys(model: Model, keys: list[str]) -> set[str]:
    """Return those of a file's unexpected keys that `from_pretrained` ignores."""
    if is_adapter(model):
        return set()
    patterns = list(model._keys_to_ignore_on_load_unexpected or ())
    # Older files have these buffers, which models now compute themselves.
    computed = ("position_ids", "rotary_emb.inv_freq")
    held = [name for name, _ in model.named_buffers()]
    patterns += [re.escape(end) + "$" for end in computed if any(n.endswith(end) for n in held)]
    return {key for key in keys if any(re.search(pattern, key) for pattern in patterns)}


def configs(model: Model) -> dict[str, str]:
    """Return the text of the config files that go beside a model's weights, by file name."""
    if is_adapter(model):
        return _adapter_configs(model)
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


def _adapter_configs(model: "PeftModel") -> dict[str, str]:
    config = model.active_peft_config.to_dict() | {"inference_mode": True}
    base = type(model.get_base_model())
    if config.get("task_type") is None:
        config["auto_mapping"] = {
            "base_model_class": base.__name__,
            "parent_library": base.__module__,
        }
    return {"adapter_config.json": json.dumps(config, indent=2, sort_keys=True, default=sorted)}


def _has_other_vocabulary(model: "PeftModel") -> bool:
    """Whether a PEFT model's vocabulary size differs from that of its base model.

    PEFT would ask the Hub. The base model has been loaded, so its config is read locally.
    """
    config, name = getattr(model, "config", None), model.active_peft_config.base_model_name_or_path
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if name and config is not None:
            base = type(config).from_pretrained(name, local_files_only=True)
            return bool(base.vocab_size != config.vocab_size)
    return False
