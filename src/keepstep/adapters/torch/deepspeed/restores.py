"""Passes restored weights on to DeepSpeed's other copies of them.

Without that, the first step after a restore of only the weights would put the old ones back, from
their masters. A restore also changes weights that it does not know of, through a state dict or the
user's `load_state_dict`. Those are found by comparing hashes from before and after it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from keepstep.adapters.torch import bits, device_hashes, marks
from keepstep.adapters.torch.deepspeed import masters, private
from keepstep.adapters.torch.flat_buffers import Span

# A hash by the `id` of a parameter, and by whether it is of the parameter's shard at stage 3.
_Hashes = dict[tuple[int, bool], str]


@contextmanager
def watch(filled: Sequence[object], has_user_loads: bool) -> Iterator[None]:
    """After a restore, update the masters of the weights that it has changed."""
    tensors = [one for one in filled if isinstance(one, torch.Tensor)]
    wrappers = masters.all_wrappers() if tensors or has_user_loads else []
    known = set(map(id, tensors))
    others = [p for one in wrappers for p in private.parameters(one) if id(p) not in known]
    before, changed = _hashes(others), set[int]()
    try:
        yield
        changed |= known
    finally:
        # Also after an error, since a second restore would find these weights unchanged.
        differing = {key for key, now in _hashes(others).items() if before.get(key, now) != now}
        for param in others:
            if (id(param), False) in differing and (id(param), True) not in differing:
                _update_shard(param)
        changed.update(key for key, _ in differing)
        restored = {tensor.data_ptr() for tensor in tensors if type(tensor) is torch.Tensor}
        for wrapper in wrappers:
            _update_masters(wrapper, changed, restored)
    for tensor in tensors:
        if hasattr(tensor, private.SHARD):
            private.release(tensor)


def _hashes(params: list[torch.Tensor]) -> _Hashes:
    """Hash the values of some parameters, and at stage 3 their shards too."""
    by_device: dict[torch.device, dict[tuple[int, bool], torch.Tensor]] = defaultdict(dict)
    for param in params:
        for is_shard, values in ((False, param), (True, getattr(param, private.SHARD, None))):
            if values is not None and values.numel():
                by_device[values.device][id(param), is_shard] = values.detach()
    found: _Hashes = {}
    for device, held in by_device.items():
        hashes = device_hashes.of(map(bits.flat_bytes, held.values()), device)
        found.update(zip(held, hashes, strict=True))
    return found


def _update_shard(param: torch.Tensor) -> None:
    """At stage 3, copy this rank's part of a gathered parameter to its shard."""
    if hasattr(param, private.SHARD) and (mark := private.mark_of(param)) is not None:
        assert isinstance(mark.offset, int)
        mark.local.copy_(param.detach().view(-1)[mark.offset :][: len(mark.local)])


def _update_masters(wrapper: object, changed: set[int], restored: set[int]) -> None:
    """Update the masters of the parameters whose `id` is in `changed`.

    `restored` has the addresses of the tensors that the restore has filled, which are left alone.
    """
    params = [id(param) for param in private.parameters(wrapper) if id(param) in changed]
    if params and (layout := masters.layout_of_wrapper(wrapper)) is not None:
        for span in filter(None, map(layout.span, params)):
            _update_master(span, restored)
        private.drop_gathered(wrapper)


def _update_master(span: Span, restored: set[int]) -> None:
    master = span.part_of(span.buffer)
    if not span.count or master.data_ptr() in restored:
        return
    if (mark := marks.of(span.param)) is not None:
        weight = mark.local
    elif span.offset is None:
        weight = span.param.detach()
    else:
        weight = span.param.detach().view(-1)[span.offset : span.offset + span.count]
    # A master that still rounds to its weight has been restored, or the weight has not changed.
    weight = weight.to(master.device)
    master.copy_(torch.where(master.to(weight.dtype) == weight, master, weight))
