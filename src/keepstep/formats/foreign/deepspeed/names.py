"""What the names of DeepSpeed's files say about a checkpoint.

A save makes a folder that is named after its *tag*, by default `global_step<N>`. It then writes the
tag into the file `latest` beside that folder.
"""

import re
from contextlib import closing, suppress

from keepstep.formats import diagnose
from keepstep.runtime.errors import UnsupportedError
from keepstep.storage.store import Store

NAME, LATEST = "deepspeed", "latest"
# Below ZeRO stage 3, only the first rank writes a model file.
MODEL_FILE = "mp_rank_00_model_states.pt"
RANK_FILE = re.compile(
    r"(?P<prefix>(bf16_|fp16_)?)zero_pp_rank_(?P<rank>[0-9]{1,9})_?mp_rank_00"
    r"_?(?P<kind>model|optim)_states\.pt"
)
MOE, PIPELINE, TENSOR = "a mixture of experts (MoE)", "pipeline parallelism", "tensor parallelism"

_ANY_FILE = re.compile(r"(.*[_0-9])?mp_rank_[0-9]+_?(model|optim)_states\.pt")
_UNIVERSAL = "zero"
# Pipeline stages also count as model-parallel ranks, so the order matters.
_REFUSED = {
    MOE: re.compile(r"(expp_rank|(layer_[0-9]+_)?expert)_[0-9]+_.*_states\.pt"),
    PIPELINE: re.compile(r"layer_[0-9]+-.*model_states\.pt"),
    TENSOR: re.compile(r".*mp_rank_0*[1-9].*_states\.pt"),
    "NVMe offloading": re.compile("offloaded_tensors"),
}
_LONGEST_TAG = 256


def is_checkpoint(names: list[str]) -> bool:
    """Return whether a folder with these entries is one of DeepSpeed's, complete or not."""
    return any(map(_ANY_FILE.fullmatch, names))


def refuse_unsupported(folder: str, names: list[str]) -> None:
    """Raise `UnsupportedError` if the names show a kind of checkpoint that cannot be read."""
    if _UNIVERSAL in names:
        raise diagnose.unreadable(
            folder,
            "it is a universal checkpoint of DeepSpeed, which keepstep does not support. Open the "
            "checkpoint that it was converted from",
        )
    for feature, pattern in _REFUSED.items():
        if any(map(pattern.fullmatch, names)):
            raise unsupported(folder, feature)


def unsupported(folder: str, feature: str) -> UnsupportedError:
    """Return the error for a checkpoint that was saved with a feature that cannot be read."""
    return diagnose.unreadable(
        folder,
        f"DeepSpeed saved it with {feature}, which keepstep does not support. Load it with "
        "DeepSpeed and export the weights, or open one of its files by itself",
    )


def rank_file(prefix: str, rank: int, kind: str) -> str:
    """Return the name of a rank's file. `kind` is `"model"` or `"optim"`."""
    return f"{prefix}zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt"


def latest_tag(store: Store, folder: str, names: list[str]) -> str | None:
    """Return the text of the folder's `latest` file, or `None` if it has no such file."""
    if LATEST not in names:
        return None
    try:
        with closing(store.open(store.join(folder, LATEST))) as file:
            return diagnose.start_of(file, _LONGEST_TAG).decode(errors="replace").strip()
    except (IsADirectoryError, FileNotFoundError):  # Scripts also give this name to a symlink.
        return None


def latest_checkpoint(store: Store, folder: str, names: list[str]) -> str | None:
    """Return the tag in the folder's `latest` file, if that checkpoint is there."""
    tag = latest_tag(store, folder, names)
    with suppress(NotADirectoryError, FileNotFoundError):
        if tag in names and is_checkpoint(store.names(store.join(folder, tag))):
            return tag
    return None
