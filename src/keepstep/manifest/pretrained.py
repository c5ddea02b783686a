"""The information needed to write a model as a Hugging Face folder, stored in the model's node."""

import msgspec

from keepstep.manifest.schema import Box, Key, Node, Shape

KEY = "huggingface"


class Source(msgspec.Struct, array_like=True, omit_defaults=True):
    """Where a tensor in the Hugging Face files comes from: the module's array `key`.

    If they are set, `box` selects a slice of that array, and `shape` reshapes it.
    """

    key: str
    box: Box | None = None
    shape: Shape | None = None


class Pretrained(msgspec.Struct, omit_defaults=True):
    """How to write a transformers or PEFT model as a Hugging Face folder.

    Attributes:
        files: The text of each config file, by its name.
        sources: The source of each key on disk that is not one of the module's own keys.
        tied: The module's keys that `from_pretrained` ties to other keys, and does not load.
        is_adapter: Whether only `sources` are written, as PEFT does.
        refusal: The reason why the folder cannot be written, or empty if it can.
    """

    files: dict[str, str] = {}
    sources: dict[str, Source] = {}
    tied: list[str] = []
    is_adapter: bool = False
    refusal: str = ""

    def as_info(self) -> dict[str, Key]:
        """Encode this record as an item of a node's `info`."""
        return {KEY: msgspec.json.encode(self).decode()}


def of(node: Node) -> Pretrained | None:
    """Return the record in a model's node, or `None` if the node has no valid one."""
    text = (node.info or {}).get(KEY)
    try:
        return msgspec.json.decode(text, type=Pretrained) if isinstance(text, str) else None
    except msgspec.DecodeError:
        return None
