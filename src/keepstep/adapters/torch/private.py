"""Every use of a private part of PyTorch. `tests/pytorch/test_private_api.py` pins each one."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules import batchnorm, instancenorm, lazy
from torch.utils.hooks import RemovableHandle

from keepstep.adapters import patching

EXTRA_STATE = "_extra_state"

# Wrappers by the name of their class, which spares importing them: the attribute that holds
# the module, and what the wrapper adds to the keys of a state dict.
WRAPPERS = {
    "torch._dynamo.eval_frame.OptimizedModule": ("_orig_mod", "_orig_mod."),
    "torch.nn.parallel.data_parallel.DataParallel": ("module", "module."),
    "torch.nn.parallel.distributed.DistributedDataParallel": ("module", "module."),
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper": (
        "_checkpoint_wrapped_module",
        "",
    ),
}
NORMS = (batchnorm._NormBase,)

# The entries of a scheduler's state that hold other schedulers, and an item for each group.
NESTED_SCHEDULERS = "_schedulers"
PER_GROUP = (
    *("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs"),
    *("base_momentums", "max_momentums"),
)

_FSDP = "torch.distributed.fsdp._fully_shard"
_METHODS = ("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict")
# These override one of the methods only to read checkpoints older than keepstep, or for
# lazy parameters, which keepstep builds itself.
_HARMLESS = (nn.Module, batchnorm._NormBase, instancenorm._InstanceNorm, lazy.LazyModuleMixin)

# What `torch.compile` says when it finds a global forward hook.
COMPILE_WARNING = r"Using `torch\.compile\(module\)` when there are global hooks"


def parameters(module: nn.Module) -> dict[str, Any]:
    """A module's own parameters by name, with ties and `None`s."""
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Any]:
    """A module's own buffers by name. Setting one here runs no hooks."""
    return module._buffers


def submodules(module: nn.Module) -> dict[str, Any]:
    """A module's children by name, with repeats and `None`s."""
    return module._modules


def non_persistent(module: nn.Module) -> set[str]:
    """The names of the buffers that are no part of a module's state."""
    return module._non_persistent_buffers_set


def version(module: nn.Module) -> int:
    """The version that a module writes into its state dict's metadata."""
    return module._version


def metadata(state_dict: Any) -> dict[str, dict[str, Any]]:
    """What each module noted about itself in a state dict, by its prefix."""
    return getattr(state_dict, "_metadata", None) or {}


def set_metadata(state_dict: Any, entries: dict[str, dict[str, Any]]) -> None:
    """Attach what `metadata` gave."""
    state_dict._metadata = entries


@functools.lru_cache(maxsize=4096)
def _overrides(cls: type) -> bool:
    own = (base for base in cls.__mro__ if base not in _HARMLESS)
    scripted = issubclass(cls, torch.jit.ScriptModule)
    return scripted or any(name in vars(base) for base in own for name in _METHODS)


def _count(hooks: dict[int, Any]) -> int:
    # Those of FSDP2 only put the sharded parameters in place, as `reshard` does.
    return len(hooks) and sum(
        not str(getattr(hook, "hook", hook).__module__).startswith(_FSDP) for hook in hooks.values()
    )


def reshard(module: Any) -> None:
    """Give a module of FSDP2 its sharded parameters, which a forward pass leaves gathered."""
    if (
        hasattr(type(module), "_get_fsdp_state")
        and module._get_fsdp_state()._training_state.name == "IDLE"
    ):
        module.reshard()


def local_tensor(dtensor: Any) -> torch.Tensor:
    """The part of a `DTensor` that this rank holds, and the same object each time."""
    local: torch.Tensor = dtensor._local_tensor
    return local


def split_indices(placement: Any, indices: torch.Tensor, count: int) -> list[torch.Tensor]:
    """How a placement shares the indices along its axis out over so many ranks."""
    factor = getattr(placement, "split_factor", None)
    along_first = type(placement)(0) if factor is None else type(placement)(0, split_factor=factor)
    return list(along_first._split_tensor(indices, count, with_padding=False, contiguous=False)[0])


def customises_state(module: nn.Module) -> bool:
    """Whether a module's state dict is anything but its parameters, buffers and extra state."""
    own = module.__dict__
    cls: type = type(module)
    return bool(
        _overrides(cls)
        or own["_state_dict_hooks"]
        or _count(own["_state_dict_pre_hooks"])
        or _count(own["_load_state_dict_post_hooks"])
        or _count(own["_load_state_dict_pre_hooks"]) > ("_load_hook" in own)
        or "state_dict" in own
        or "load_state_dict" in own
    )


def optimizer_has_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether any hook runs when the optimizer's state dict is made or loaded."""
    return any(
        vars(optimizer).get(f"_optimizer_{action}_{when}_hooks")
        for action in ("state_dict", "load_state_dict")
        for when in ("pre", "post")
    )


def is_dispatch_subclass(cls: type[torch.Tensor]) -> bool:
    """Whether tensors of a class only stand for values that are kept elsewhere."""
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a sparse COO tensor, coalesced or not."""
    return tensor._indices(), tensor._values()


def quantized(values: torch.Tensor, scale: Any, zero_point: Any, axis: int | None) -> torch.Tensor:
    """A quantized tensor with exactly these integers."""
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(values, scale, zero_point)
    return torch._make_per_channel_quantized_tensor(values, scale, zero_point, axis)


def swap(first: torch.Tensor, second: torch.Tensor) -> None:
    """Exchange two tensors' contents and classes.

    `torch.utils.swap_tensors` refuses while a graph refers to one, as that of `weight_norm`
    does. A graph on the meta device computes nothing, so it can be left with the old contents.
    """
    first.__class__, second.__class__ = second.__class__, first.__class__
    torch._C._swap_tensor_impl(first, second)


@contextlib.contextmanager
def watching_copies(
    source: Callable[[nn.Module], None], result: Callable[[nn.Module], None]
) -> Iterator[None]:
    """Report each module that is copied inside the block, and each copy. No hook sees these."""
    with patching.patched(
        patching.Patch(nn.Module, "__getstate__", patching.before(source)),
        patching.Patch(nn.Module, "__setstate__", patching.after(result)),
    ):
        yield


def runs_last(handle: RemovableHandle) -> bool:
    """Whether no hook follows this one, so that it can remove itself while it runs."""
    hooks = handle.hooks_dict_ref()
    return not hooks or next(reversed(hooks)) == handle.id
