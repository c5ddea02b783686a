"""Models of transformers and PEFT, whose folders have other keys than their modules do."""

from typing import Any

from keepstep.adapters.torch.huggingface import folder_layout, private, translation
from keepstep.graph.adapter import Info, ModelFile
from keepstep.manifest.schema import Entry


def info(module: Any) -> Info:
    """For a save: what it takes to write a module as a folder, if it is such a model."""
    return folder_layout.describe(module).as_info() if private.is_model(module.__class__) else {}


def translate(module: Any, saved: ModelFile) -> Entry:
    """See `Adapter.translate`."""
    return translation.translate(module, saved) if private.is_model(module.__class__) else None
