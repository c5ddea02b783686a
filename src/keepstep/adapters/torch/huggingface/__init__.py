"""Support for models of transformers and PEFT, whose files use other keys than their modules do."""

from torch import nn

from keepstep.adapters.torch.huggingface import folder_layout, private, translation
from keepstep.graph.adapter import Info, ModelFile
from keepstep.manifest.schema import Entry


def info(module: nn.Module | None) -> Info:
    """Return what is needed to export a module like `save_pretrained`, if it is such a model."""
    cls: type = module.__class__
    if module is None or not private.is_model(cls):
        return {}
    return folder_layout.describe(module).as_info()


def translate(module: nn.Module, saved: ModelFile) -> Entry:
    """Convert a saved model's keys to the module's. See `ReadsModelFiles.translate`."""
    cls: type = module.__class__
    return translation.translate(module, saved) if private.is_model(cls) else None
