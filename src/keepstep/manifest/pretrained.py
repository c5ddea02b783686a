"""What it takes to write a model as a Hugging Face folder. It is stored in the model's node."""

import msgspec

from keepstep.manifest.schema import Box, Key, Node, Shape

KEY = "huggingface"


class Source(msgspec.Struct, array_like=True, omit_defaults=True):
    """What a key on disk holds: one of the module's arrays, or a box of it in another shape."""

    key: str
    box: Box | None = None
    shape: Shape | None = None


class Pretrained(msgspec.Struct, omit_defaults=True):
    """A model of transformers or PEFT.

    Attributes:
        files: The text of each config file, by its name.
        sources: The keys on disk that are not the module's own.
        tied: The module's keys that `from_pretrained` ties to others, and does not look for.
        is_adapter: Whether only `sources` are written, as PEFT does.
        refusal: Why no such folder can be written, if none can.
    """

    files: dict[str, str] = {}
    sources: dict[str, Source] = {}
    tied: list[str] = []
    is_adapter: bool = False
    refusal: str = ""

    def as_info(self) -> dict[str, Key]:
        """For a node's `info`."""
        return {KEY: msgspec.json.encode(self).decode()}


def of(node: Node) -> Pretrained | None:
    """What a node says of its model, if it is one's."""
    text = (node.info or {}).get(KEY)
    try:
        return msgspec.json.decode(text, type=Pretrained) if isinstance(text, str) else None
    except msgspec.DecodeError:
        return None
