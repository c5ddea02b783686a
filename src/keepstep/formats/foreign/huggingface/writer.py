"""Writes a folder that `from_pretrained` can load."""

import json
import re
from dataclasses import dataclass
from functools import partial

from msgspec import structs

from keepstep.formats.foreign import safetensors
from keepstep.formats.foreign.huggingface.trainer_files import CONFIGS
from keepstep.formats.foreign.temp_files import TempFiles
from keepstep.formats.write_plan import WriteJob
from keepstep.manifest import boxes, dtypes, paths, pretrained
from keepstep.manifest.payload import Payload
from keepstep.manifest.pretrained import Pretrained, Source
from keepstep.manifest.saved import SavedGraph, children_of, size_of
from keepstep.manifest.schema import ArrayInfo, ArrayRef, Body, Box, Entry, NodeRef
from keepstep.runtime.errors import UnsupportedError, listed
from keepstep.storage.store import Store

_INDEX = "model.safetensors.index.json"
_OURS = re.compile(r"model(-[0-9]+-of-[0-9]+(-[0-9a-f]+)?)?\.safetensors(\.index\.json)?")


@dataclass
class Folder:
    """The contents of the folder that will be written.

    Attributes:
        tensors: For each tensor's name on disk, the index of the array that it comes from, and
            which part of that array it is.
    """

    described: Pretrained
    tensors: dict[str, tuple[int, Source]]


def arrange(body: Body) -> tuple[Folder, list[str]]:
    """Find the single model in a graph. Also returns the paths of everything that is left out."""
    graph = SavedGraph(body)

    def is_no_model(ref: NodeRef) -> bool:
        return pretrained.KEY not in (body.nodes[ref.index].info or ())

    models: dict[Entry, str] = {}
    for path, entry in graph.walk(body.root, enter=is_no_model):
        if type(entry) is NodeRef:
            models.setdefault(entry, path)
    if len(models) != 1:
        found = (
            f"several ({listed(list(models.values()))}). Select one"
            if models
            else "none. Restore the weights into one, and save that"
        )
        raise UnsupportedError(
            f"The huggingface format holds one model of transformers or PEFT, and there is {found}."
        )
    [(model, top)] = models.items()
    node = graph.node(model)
    described = (node and pretrained.of(node)) or Pretrained(refusal="its record is malformed")
    if described.refusal:
        raise UnsupportedError(
            f"{top or 'The model'} cannot be written in the huggingface format: "
            f"{described.refusal}. Use its own save_pretrained."
        )
    left_out = [path for path, _ in graph.leaves(body.root, "") if not paths.is_under(path, top)]
    left_out = list(
        dict.fromkeys(path.partition("/")[0] if "/" not in top else path for path in left_out)
    )
    arrays: dict[str, int] = {}
    _name_arrays(graph, model, top, "", arrays, left_out, ())
    return Folder(described, _on_disk(described, arrays, body.arrays)), left_out


def _name_arrays(
    graph: SavedGraph,
    entry: Entry,
    path: str,
    key: str,
    arrays: dict[str, int],
    left_out: list[str],
    above: tuple[Entry, ...],
) -> None:
    """Record each array in `arrays` under every key that it has in a state dict."""
    node = graph.node(entry)
    if type(entry) is ArrayRef:
        arrays[key] = entry.index
    elif node is not None and node.kind in ("module", paths.FLAT) and entry not in above:
        for name, (below, child) in zip(node.keys or (), children_of(node, path), strict=False):
            if name not in paths.ADDED:
                name = f"{key}.{name}" if key else str(name)
                _name_arrays(graph, child, below, name, arrays, left_out, (*above, entry))
    elif entry is not None:
        left_out.append(path)


def _on_disk(
    described: Pretrained, arrays: dict[str, int], infos: list[ArrayInfo]
) -> dict[str, tuple[int, Source]]:
    """Return `Folder.tensors`, given the index of each array by its state dict key.

    This applies the model's renames and splits, and drops the duplicate names of tied weights.
    """
    tensors = {}
    for name, source in described.sources.items():
        if (index := arrays.get(source.key)) is not None:
            if source.box is not None and not boxes.inside(source.box, infos[index].shape):
                raise UnsupportedError(f"{source.key!r} no longer has the shape that it had.")
            tensors[name] = index, source
    if described.is_adapter and described.sources:
        return tensors
    moved = {source.key for source in described.sources.values()}
    tensors |= {key: (index, Source(key)) for key, index in arrays.items() if key not in moved}
    untied = {index for key, index in arrays.items() if key not in described.tied}
    return {
        name: (index, source)
        for name, (index, source) in tensors.items()
        if source.key not in described.tied or index not in untied
    }


def write(
    files: TempFiles, job: WriteJob, body: Body, folder: Folder, payloads: list[Payload]
) -> None:
    """Write the configs and the weights. The file that `from_pretrained` opens is written last."""
    store, described = job.store, folder.described
    tensors = {
        name: _part(body.arrays[index], payloads[index], source)
        for name, (index, source) in folder.tensors.items()
    }
    for name in filter(described.files.__contains__, CONFIGS):
        text = described.files[name]
        if name == CONFIGS[0]:
            text = _with_dtype(text, [info for info, _ in tensors.values()])
        files.put(store.join(job.path, name), text.encode())
    shards = [tensors] if described.is_adapter else _split(tensors, job.max_shard_bytes)
    if len(shards) == 1:
        name = "adapter_model" if described.is_adapter else "model"
        safetensors.write(
            files, store.join(job.path, f"{name}.safetensors"), tensors, {}, job.progress
        )
        return
    names = [f"model-{at + 1:05d}-of-{len(shards):05d}" for at in range(len(shards))]
    # The shards that the old index lists must stay intact until that index is replaced.
    is_taken = store.exists(store.join(job.path, f"{names[0]}.safetensors"))
    names = [
        f"{name}-{files.save_id}.safetensors" if is_taken else f"{name}.safetensors"
        for name in names
    ]
    for name, shard in zip(names, shards, strict=True):
        safetensors.write(files, store.join(job.path, name), shard, {}, job.progress)
    index = {
        "metadata": {"total_size": sum(size_of(info) for info, _ in tensors.values())},
        "weight_map": {
            key: name for name, shard in zip(names, shards, strict=True) for key in shard
        },
    }
    files.put(store.join(job.path, _INDEX), json.dumps(index, indent=2).encode())


def remove_replaced(store: Store, folder: str, written: list[str]) -> None:
    """Remove the model's weight files that are not among those just `written`.

    Otherwise `from_pretrained` would prefer an old single file to a new index of shards. After an
    adapter has been written, nothing is removed.
    """
    if not any(_OURS.fullmatch(store.split(path)[1]) for path in written):
        return
    for name in sorted(filter(_OURS.fullmatch, store.names(folder)), reverse=True):
        if store.join(folder, name) not in written:
            store.delete(store.join(folder, name))
    store.sync_folder(folder)


def _split(tensors: safetensors.Tensors, most: int) -> list[safetensors.Tensors]:
    """Divide tensors into shards of at most `most` bytes. A larger tensor is a shard by itself."""
    shards: list[safetensors.Tensors] = [{}]
    room = most
    for key, (info, payload) in tensors.items():
        if size_of(info) > room and shards[-1]:
            shards.append({})
            room = most
        shards[-1][key], room = (info, payload), room - size_of(info)
    return shards


def _part(info: ArrayInfo, payload: Payload, source: Source) -> tuple[ArrayInfo, Payload]:
    """Return the info and the payload of the slice of an array that `source` selects."""
    if source.box is None or source.shape is None:
        return info, payload
    return structs.replace(info, shape=source.shape), partial(_read_part, info, payload, source.box)


def _read_part(info: ArrayInfo, payload: Payload, place: Box, box: Box, out: memoryview) -> None:
    """Read into `out` one `box` of the slice that is at `place` within the array."""
    more = len(place.shape) - len(box.shape)
    wanted = boxes.shifted(Box((0,) * more + box.start, (1,) * more + box.shape), place.start)
    if isinstance(payload, memoryview):
        boxes.copy_overlap(out, wanted, boxes.whole(info.shape), payload)
    else:
        payload(wanted, out)


def _with_dtype(text: str, infos: list[ArrayInfo]) -> str:
    """Update the dtype in a config, since `from_pretrained` creates the model in that dtype."""
    dtype = next((info.dtype for info in infos if dtypes.get(info.dtype).floating), None)
    try:
        config = dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise UnsupportedError(
            f"The model's {CONFIGS[0]} is not valid as a config ({error})."
        ) from None
    if dtype is not None and "quantization_config" not in config:
        for level in (config, *(part for part in config.values() if isinstance(part, dict))):
            level.update(dict.fromkeys(level.keys() & {"dtype", "torch_dtype"}, dtype))
        config["dtype"] = dtype
    return json.dumps(config, indent=2, sort_keys=True) + "\n"
