"""Reads the files next to a model's weights: its config, and the state that a trainer saved.

By default such a folder opens as just its weights, like any model folder. It can also be opened as
a whole. The weights are then under `model`, and each other part is named after its file.
Under DeepSpeed, the whole is the engine's checkpoint in that folder and the trainer's other files.
"""

import contextlib
import re
from functools import partial

from keepstep.formats import detect, diagnose
from keepstep.formats.foreign import source_files
from keepstep.formats.foreign.deepspeed import names as deepspeed_names
from keepstep.formats.foreign.foreign_checkpoint import ForeignCheckpoint
from keepstep.formats.foreign.origins import ForeignIndex
from keepstep.formats.foreign.torch_save.archive_file import open_archive
from keepstep.formats.foreign.tree_nodes import describe
from keepstep.formats.format import Detected
from keepstep.formats.open_checkpoint import MODEL, OpenCheckpoint
from keepstep.graph import values
from keepstep.manifest.pretrained import Pretrained
from keepstep.manifest.saved import Edge
from keepstep.manifest.schema import UNREADABLE, Atom, Entry, Node, NodeRef
from keepstep.runtime.errors import UnsupportedError
from keepstep.storage.store import Store, read_range

_MOST_CONFIG = 16 << 20
CONFIGS = ("config.json", "generation_config.json", "adapter_config.json")
_TRAINING = re.compile(
    r"(?P<part>(optimizer|scheduler|scaler|sampler|dl_state_dict|rng_state|random_states"
    r"|custom_checkpoint)(_[0-9]+)?)\.(pt|pth|bin|pkl)|(?P<json>trainer_state)\.json"
    r"|(pytorch_)?(?P<model>model_[0-9]+)\.(safetensors|bin)"
    r"|(?P<shards>optimizer|pytorch_model_fsdp)_(?P<number>[0-9]+)"
)
# The parts that a checkpoint of DeepSpeed's engine may have, beside the model.
_ENGINE_PARTS = ("optimizer", "scheduler", "deepspeed", "client_state")
# The parts that Trainer and Accelerate write after DeepSpeed has saved.
_WRITTEN_LAST = ("trainer_state", "random_states_0")
# This file is a pickled object that is not needed for resuming.
_ARGUMENTS = "training_args.bin"


class _InParts(ForeignCheckpoint):
    """A whole trainer folder: the weights under the name `MODEL`, and the other saved parts."""

    def __init__(
        self,
        path: str,
        format: str,
        found: ForeignIndex,
        parts: dict[str, Entry],
        *,
        checksummed: bool,
    ) -> None:
        found.body.nodes.append(Node("dict", list(parts.values()), list(parts)))
        found.body.root = NodeRef(len(found.body.nodes) - 1)
        super().__init__(path, format, found, checksummed=checksummed)
        self.other_parts = [name for name in parts if name != MODEL]

    def find(self, path: str) -> Edge:
        """Find an edge. The path of a weight may omit the `MODEL` prefix."""
        route = self.graph.route(path) or self.graph.route(f"{MODEL}/{path}")
        return route[-1] if route else super().find(path)


def find_training_files(names: list[str]) -> dict[str, str]:
    """Find a trainer's files among a folder's entries, and map each part's name to its file."""
    parts = {}
    for found in filter(None, map(_TRAINING.fullmatch, sorted(names))):
        name = found["part"] or found["json"] or found["model"]
        if found["shards"]:
            name = "optimizer" if found["shards"] == "optimizer" else MODEL
            name += f"_{found['number']}" if found["number"] != "0" else ""
        parts[name] = found[0]
    return parts


def with_parts(
    store: Store, folder: str, names: list[str], weights: Detected | None
) -> Detected | None:
    """Return a folder's checkpoint, given its detected `weights` and the `names` in it.

    The checkpoint opens as just the weights, and its `open_whole` adds the trainer's files. If
    `weights` is `None`, the folder is a checkpoint only if it holds the model as FSDP shards or in
    DeepSpeed's checkpoint, and otherwise the result is `None`.
    """
    parts = find_training_files(names)
    # DeepSpeed's copy of a PEFT model lacks the frozen base, which only an adapter's file may do.
    is_whole_model = parts and CONFIGS[2] not in names
    engine = deepspeed_names.latest_checkpoint(store, folder, names) if is_whole_model else None
    open_whole = partial(_open_whole, store, folder, names, weights, parts, engine)
    # Accelerate writes optimizer.bin. Trainer writes optimizer.pt, and then its own state last, so
    # a Trainer folder without that state is unfinished.
    is_step = "optimizer" in parts and ("trainer_state" in parts or "optimizer.pt" not in names)
    is_step |= engine is not None and not parts.keys().isdisjoint(_WRITTEN_LAST)
    if weights is None and engine is not None:
        return Detected(deepspeed_names.NAME, folder, open_whole, is_step=is_step)
    if weights is None:
        return Detected("dcp", folder, open_whole, is_step=True) if MODEL in parts else None

    def open_weights() -> OpenCheckpoint:
        stored = _open_weights(store, folder, names, weights)
        others = dict.fromkeys([*(_ENGINE_PARTS if engine else ()), *parts])
        stored.open_whole, stored.other_parts = open_whole, [n for n in others if n != MODEL]
        return stored

    path = folder if parts else weights.path
    return weights._replace(path=path, open=open_weights, one_file=False, is_step=is_step)


def _open_weights(store: Store, folder: str, names: list[str], weights: Detected) -> OpenCheckpoint:
    """Open the weights, and attach the text of the folder's config files to their root."""
    stored = weights.open()
    _attach_configs(store, folder, names, stored.graph.node(stored.body.root))
    read = {store.split(path)[1] for path in (weights.path, *(s.path for s in stored.sources))}
    stored.unchecked = sorted(name for name in set(names) - read if not name.startswith("."))
    return stored


def _attach_configs(store: Store, folder: str, names: list[str], model: Node | None) -> None:
    if model is not None:
        texts = {name: _text(store, store.join(folder, name)) for name in CONFIGS if name in names}
        if files := {name: text for name, text in texts.items() if text}:
            described = Pretrained(files, is_adapter=CONFIGS[2] in files)
            model.info = {**(model.info or {}), **described.as_info()}


def _text(store: Store, path: str) -> str:
    try:
        with contextlib.closing(store.open(path)) as file:
            return read_range(file, 0, min(file.size, _MOST_CONFIG)).decode("utf-8-sig")
    except (OSError, ValueError):  # The weights are usable even without the config.
        return ""


def _open_whole(
    store: Store,
    folder: str,
    names: list[str],
    weights: Detected | None,
    parts: dict[str, str],
    engine: str | None,
) -> OpenCheckpoint:
    """Open the weights and the trainer's files in `parts` as one checkpoint.

    `engine` is the name of DeepSpeed's checkpoint in the folder, if there is one. Its master copies
    are taken instead of `weights`, which are rounded.
    """
    found, children, checksummed = ForeignIndex(), dict[str, Entry](), []
    unchecked, format = set(names), "dcp" if weights is None else weights.format

    def take(name: str, stored: OpenCheckpoint, root: Entry, prefix: str) -> None:
        assert isinstance(stored, ForeignCheckpoint)
        children[name] = found.absorb(stored.index, root, prefix)
        checksummed.append(stored.checksummed)

    try:
        if engine and (held := _open_engine(store, store.join(folder, engine), weights)):
            found, format, checksummed = held.index, held.format, [held.checksummed]
            top = held.graph.node(held.body.root)
            assert top is not None
            children.update(zip(map(str, top.keys or ()), top.values, strict=True))
            _attach_configs(store, folder, names, held.graph.node(children[MODEL]))
            unchecked -= {engine, deepspeed_names.LATEST}
        elif weights is not None:
            stored = _open_weights(store, folder, names, weights)
            take(MODEL, stored, stored.body.root, "")
            found.body.metadata = describe(_metadata(stored), found.body)
            unchecked = set(stored.unchecked)
        for name, file in parts.items():
            path = store.join(folder, file)
            if name in children:
                continue
            unchecked.discard(file)
            if file.endswith(".json"):
                with diagnose.reading(path):
                    children[name] = describe(
                        source_files.json_at(store, path, object, "JSON"), found.body
                    )
                continue
            try:
                stored = _open_part(store, path)
            except UnsupportedError as error:
                children[name] = Atom(UNREADABLE, str(error).rstrip("."))
                unchecked.add(file)
            else:
                top = stored.graph.node(stored.body.root)
                # FSDP checkpoints nest their contents under one extra key.
                if stored.format == "dcp" and top is not None and len(top.values) == 1:
                    take(name, stored, top.values[0], "" if top.keys == [name] else name)
                else:
                    take(name, stored, stored.body.root, name)
    except BaseException:
        found.close()
        raise
    if _ARGUMENTS in unchecked:
        unchecked.remove(_ARGUMENTS)
        found.other_checks.append(partial(_check_zip, store, store.join(folder, _ARGUMENTS)))
    whole = _InParts(folder, format, found, children, checksummed=all(checksummed))
    whole.unchecked = sorted(name for name in unchecked if not name.startswith("."))
    return whole


def _metadata(stored: OpenCheckpoint) -> dict[object, object]:
    node = stored.graph.node(stored.body.metadata)
    return (
        {}
        if node is None
        else dict(zip(node.keys or (), map(values.plain, node.values), strict=False))
    )


def _open_engine(store: Store, path: str, weights: Detected | None) -> ForeignCheckpoint | None:
    """Open DeepSpeed's checkpoint. Returns `None` if it is unsupported and there are `weights`."""
    try:
        stored = _open_part(store, path)
    except UnsupportedError:
        if weights is None:
            raise
        return None
    assert isinstance(stored, ForeignCheckpoint)
    return stored


def _open_part(store: Store, path: str) -> OpenCheckpoint:
    if (found := detect.in_file_or_folder(store, path)) is None:
        raise diagnose.damaged(path, "it is not what a trainer writes under that name")
    return found.open()


def _check_zip(store: Store, path: str) -> None:
    with diagnose.reading(path), contextlib.closing(store.open(path)) as file:
        open_archive(file).check_rest()
