"""Support for models of transformers and PEFT, whose files use other keys than their modules do."""

from torch import nn

from keepstep.adapters.torch.huggingface import folder_layout, private, translation
from keepstep.graph.adapter import Info, ModelFile
from keepstep.manifest.schema import Entry


def info(module: nn.Module | None) -> Info:
    """Return the metadata with which a checkpoint can be exported as `save_pretrained` would.

    It is empty unless the module is a model of transformers or PEFT.
    """
    cls: type = module.__class__
    if module is None or not private.is_model(cls):
        return {}
    return folder_layout.describe(module).as_info()


def translate(module: nn.Module, saved: ModelFile) -> Entry:
    """Return a saved model's tensors under the keys that the live module uses.

    Return `None` if the module is not a model of transformers or PEFT, or if no key has to change.
    """
    cls: type = module.__class__
    return translation.translate(module, saved) if private.is_model(cls) else None
