"""Builds the graph that a plain PyTorch run would have saved, from DeepSpeed's parsed files."""

from collections import defaultdict
from typing import Any

import numpy as np

from keepstep.formats.foreign.deepspeed.partitions import Pieces
from keepstep.formats.foreign.deepspeed.state_files import StateFile, items
from keepstep.formats.foreign.deepspeed.training import STEP, Parameter, Training
from keepstep.formats.foreign.origins import ForeignIndex
from keepstep.formats.foreign.torch_save.reader import module_versions
from keepstep.formats.foreign.torch_save.tensor_records import Tensor
from keepstep.formats.foreign.tree_nodes import describe
from keepstep.formats.open_checkpoint import MODEL
from keepstep.graph import values
from keepstep.manifest import dotted, paths
from keepstep.manifest.schema import (
    UNREADABLE,
    ArrayInfo,
    ArrayRef,
    Atom,
    Entry,
    Node,
    NodeRef,
    Owner,
    Shape,
)
from keepstep.runtime.errors import printable

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
# These are set only if the engine does curriculum learning or drops tokens.
_OTHER_STATE = ("data_sampler", "random_ltd")
# DeepSpeed merges the user's `client_state` into the dict that has these keys.
_RESERVED = frozenset(
    (
        *(*_COUNTERS, *_OTHER_STATE, "module", "buffer_names", "optimizer", "lr_scheduler"),
        *("param_shapes", "shared_params", "frozen_param_shapes", "frozen_param_fragments"),
        *("sparse_tensor_module_names", "csr_tensor_module_names", "ds_config", "ds_version"),
        *("dp_world_size", "mp_world_size", "checkpoint_parallel_dimensions"),
        "universal_checkpoint_info",
    )
)


class GraphBuilder:
    """Adds a checkpoint's graph to an index.

    Args:
        model: The first rank's model file.
        training: What the optimizer has saved, if there was one.
        frozen: At stage 3, the shape and the pieces of each frozen parameter. It is `None` at the
            other stages, whose model file has whole tensors.
    """

    def __init__(
        self,
        found: ForeignIndex,
        model: StateFile,
        training: Training | None,
        frozen: dict[str, tuple[Shape, Pieces]] | None,
    ) -> None:
        self._found, self._file, self._training, self._frozen = found, model, training, frozen
        self._buffers = set(model.fields.get("buffer_names") or ())

    def root(self) -> NodeRef:
        """Add the whole graph, and return its root."""
        fields, entry = self._file.fields, self._file.translator.entry
        weights = self._weights()
        parts: dict[str, Entry] = {MODEL: self._module(weights)}
        if self._training is not None:
            with self._training.file.reading():
                parts["optimizer"] = self._optimizer(self._training, weights)
        if fields.get("lr_scheduler") is not None:
            parts["scheduler"] = entry(fields["lr_scheduler"], "scheduler")
        names = [name for name in (*_COUNTERS, *_OTHER_STATE) if fields.get(name) is not None]
        engine = {name: entry(fields[name], f"deepspeed/{name}") for name in names}
        if self._training is not None and self._training.loss_scaler:
            engine["loss_scaler"] = describe(self._training.loss_scaler, self._found.body)
        parts["deepspeed"] = self._add("dict", engine)
        if client := {key: record for key, record in fields.items() if key not in _RESERVED}:
            parts["client_state"] = self._dict(self._file, client, "client_state")
        return self._add("dict", parts)

    def _weights(self) -> dict[str, Entry]:
        """Add the model's weights and buffers, and return them by their state dict keys."""
        file, module = self._file, items(self._file.fields["module"])
        assembled = {
            n: self._weight(n, *held, "frozen") for n, held in (self._frozen or {}).items()
        }
        for one in self._training.parameters if self._training else ():
            if one.name is not None and one.shape is not None and one.master is not None:
                assembled[one.name] = self._weight(one.name, one.shape, one.master, "trainable")
        # `shared_params` misses a module that has two names, whose keys have the same tensor.
        by_tensor: dict[Tensor | None, list[ArrayRef]] = defaultdict(list)
        for name in assembled.keys() & module.keys():
            by_tensor[file.tensor(module[name])].append(assembled[name])
        shared = file.fields.get("shared_params")
        shared = dict(shared) if type(shared) is list else items(shared)
        weights: dict[str, Entry] = {}
        for name, record in module.items():
            tensor = file.tensor(record)
            is_parameter = tensor is not None and name not in self._buffers
            is_placeholder = self._frozen is not None and tensor and tensor.shape == (0,)
            if name in assembled:
                weights[name] = assembled[name]
            elif is_parameter and len(by_tensor[tensor]) == 1:
                weights[name] = by_tensor[tensor][0]
            elif not (is_parameter and is_placeholder):
                weights[name] = file.translator.entry(record, _path(name))
            elif shared.get(name) in assembled:
                weights[name] = assembled[shared[name]]
            elif shared.get(name, name) in module:  # Otherwise it is tied to an excluded weight.
                weights[name] = _unreadable(file, f"has only a placeholder for {name!r}")
        return weights | assembled

    def _weight(self, name: str, shape: Shape, pieces: Pieces, role: str) -> ArrayRef:
        info = ArrayInfo(_path(name), pieces.dtype, shape, "torch.parameter", role)
        return self._found.add(info, pieces.origin(info))

    def _module(self, weights: dict[str, Entry]) -> NodeRef:
        """Nest the weights into module nodes."""
        nodes = self._found.body.nodes
        ref = self._add("module", weights)
        dotted.nest(nodes, ref.index, module_versions(self._file.fields["module"]))
        # These are the live model's own names, so no library has to translate them.
        for node in nodes[ref.index :]:
            node.info = {k: v for k, v in (node.info or {}).items() if k != paths.DOTTED} or None
        return ref

    def _optimizer(self, training: Training, weights: dict[str, Entry]) -> Entry:
        if training.unreadable:
            cause = f"has optimizer state that cannot be read by parameter: {training.unreadable}"
            return _unreadable(training.file, cause)
        owners, state = list[Owner](), dict[str, Entry]()
        for one in training.parameters:
            ref, label = None if one.name is None else weights[one.name], None
            array = ref.index if type(ref) is ArrayRef else None
            if one.state:
                label = f"[{len(owners)}]" if array is None else self._found.body.arrays[array].key
                state[label] = self._slots(training.file, one, f"optimizer/state/{label}")
            owners.append(Owner(array, None, one.shape, one.group, label))
        groups = [
            self._dict(training.file, group, f"optimizer/param_groups/{position}")
            for position, group in enumerate(training.groups)
        ]
        nodes = self._found.body.nodes
        nodes.append(Node("list", list(groups)))
        parts = {"param_groups": NodeRef(len(nodes) - 1), "state": self._add(paths.FLAT, state)}
        optimizer = self._add("optimizer", parts)
        nodes[-1].owners = owners
        if training.groups and all(map(_is_adam, training.groups)):
            nodes[-1].info = {"signature": "Adam"}
        return optimizer

    def _slots(self, file: StateFile, parameter: Parameter, path: str) -> NodeRef:
        """Add one parameter's optimizer state. It shares no array with another parameter's."""
        slots: dict[Any, Entry] = {}
        for key, held in parameter.state.items():
            below = paths.join(path, paths.spell(values.encode(key, path)))
            if isinstance(held, Pieces):
                shape = parameter.shape or ()
                info = ArrayInfo(below, held.dtype, shape, "torch")
                slots[key] = self._found.add(info, held.origin(info))
            elif key == STEP:
                info = ArrayInfo(below, "float32", (), "torch")
                slots[key] = self._found.add(info, np.array(file.number(held), np.float32).copy)
            elif (tensor := file.tensor(held)) and not tensor.shape:
                pieces = Pieces(tensor.dtype, [file.span(held)].copy)
                info = ArrayInfo(below, tensor.dtype, (), "torch")
                slots[key] = self._found.add(info, pieces.origin(info))
            else:
                slots[key] = file.translator.entry(held, below)
        return self._add("dict", slots)

    def _dict(self, file: StateFile, records: dict[Any, Any], path: str) -> NodeRef:
        node = Node("dict", [], [values.encode(key, path) for key in records])
        return file.translator.container(records, node, records.values(), path)

    def _add(self, kind: str, children: dict[Any, Any]) -> NodeRef:
        keys = [values.encode(key, "") for key in children]
        self._found.body.nodes.append(Node(kind, list(children.values()), keys))
        return NodeRef(len(self._found.body.nodes) - 1)


def _path(name: str) -> str:
    return "/".join((MODEL, *map(paths.spell, name.split("."))))


def _unreadable(file: StateFile, cause: str) -> Atom:
    return Atom(UNREADABLE, printable(f"{file.path} {cause}"))


def _is_adam(settings: dict[Any, Any]) -> bool:
    """Recognize PyTorch's Adam and DeepSpeed's own kinds, which keep the same state.

    DeepSpeed's LAMB has their settings too, and limits for its coefficient besides.
    """
    is_fused = {"bias_correction", "betas"} <= settings.keys() and "max_coeff" not in settings
    return is_fused or "amsgrad" in settings
