"""PyTorch's tensors, and the distributions that can be rebuilt from their parameter tensors."""

import functools
from collections.abc import Callable

import numpy as np
import numpy.typing as npt
import torch
from torch import distributions

from keepstep.manifest.dtypes import Array
from keepstep.snapshots.arrays import Arrays
from keepstep.snapshots.torch import private

# A placeholder for `probs` or `logits`, whichever the distribution was constructed with.
_ODDS = "odds"
# The constructor arguments of each class. If the attribute has another name, it follows a colon.
_FAMILIES = {
    **dict.fromkeys(("Normal", "LogNormal", "Laplace", "Cauchy", "Gumbel"), "loc scale"),
    **dict.fromkeys(("HalfNormal", "HalfCauchy"), "scale"),
    **dict.fromkeys(("Exponential", "Poisson"), "rate"),
    **dict.fromkeys(("Beta", "Kumaraswamy"), "concentration1 concentration0"),
    **dict.fromkeys(("Gamma", "InverseGamma"), "concentration rate"),
    **dict.fromkeys(("Bernoulli", "ContinuousBernoulli", "Geometric", "Categorical"), _ODDS),
    **dict.fromkeys(("OneHotCategorical", "OneHotCategoricalStraightThrough"), _ODDS),
    **dict.fromkeys(("Binomial", "NegativeBinomial", "Multinomial"), f"total_count {_ODDS}"),
    "Chi2": "df",
    "Dirichlet": "concentration",
    "Pareto": "scale alpha",
    "StudentT": "df loc scale",
    "Uniform": "low high",
    "VonMises": "loc concentration",
    "Weibull": "scale concentration",
    "MultivariateNormal": "loc scale_tril",
    "LowRankMultivariateNormal": "loc cov_factor cov_diag",
    "Independent": "base_distribution:base_dist reinterpreted_batch_ndims",
    "MixtureSameFamily": "mixture_distribution component_distribution",
    "TransformedDistribution": "base_distribution:base_dist transforms",
}
_TRANSFORMS = {
    **dict.fromkeys(("ExpTransform", "SigmoidTransform", "SoftplusTransform", "TanhTransform"), ""),
    "AffineTransform": "loc scale event_dim",
    "ComposeTransform": "parts",
}
_ARGUMENTS = {getattr(distributions, k): v.split() for k, v in (_FAMILIES | _TRANSFORMS).items()}


def dtype_name(dtype: torch.dtype) -> str:
    """Return a dtype's name without the `torch.` prefix."""
    return str(dtype).removeprefix("torch.")


def named_dtype(name: str) -> torch.dtype:
    """The reverse of `dtype_name`."""
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise TypeError(f"PyTorch has no dtype {name!r}.")
    return dtype


class TorchArrays(Arrays):
    """Operations on tensors. New tensors are created on `device`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def is_array(self, obj: object) -> bool:
        return isinstance(obj, torch.Tensor)

    def dtype(self, array: torch.Tensor) -> str:
        return dtype_name(array.dtype)

    def convert(self, obj: object, dtype: str | None = None) -> torch.Tensor:
        if isinstance(obj, np.ndarray | np.generic):
            return torch.from_numpy(np.array(obj)).to(self.device)
        return torch.tensor(obj, dtype=named_dtype(dtype or "float32"), device=self.device)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype | npt.DTypeLike) -> torch.Tensor:
        if not isinstance(dtype, torch.dtype):
            dtype = named_dtype(np.dtype(dtype).name)
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def from_size(self, size: int) -> torch.Tensor:
        return self.zeros((size, 0), torch.float32)

    def to_host(self, array: torch.Tensor) -> Array:
        array = array.detach() if array.layout is torch.strided else array.detach().to_dense()
        narrow = array.is_floating_point() and array.itemsize < 4
        return (array.float() if narrow else array).numpy(force=True)

    def from_host(self, values: Array, like: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.from_numpy(np.array(values, order="C")).to(like.device, like.dtype)

    def split(self, obj: object) -> tuple[str, dict[str, object]] | None:
        if (arguments := _ARGUMENTS.get(type(obj))) is None:
            return None
        parts = {}
        for argument in arguments:
            # Whichever of `probs` and `logits` was set first is the constructor's argument. The
            # other is computed and cached on demand.
            if argument == _ODDS:
                given = vars(private.categorical_of(obj))
                argument = next(name for name in given if name in ("probs", "logits"))
            parts[argument.partition(":")[0]] = getattr(obj, argument.rpartition(":")[2])
        if private.caches(obj):
            parts["cache_size"] = 1
        return type(obj).__name__, parts

    def constructor(self, kind: str) -> Callable[..., object] | None:
        if kind in _FAMILIES:
            return functools.partial(getattr(distributions, kind), validate_args=False)
        return getattr(distributions, kind) if kind in _TRANSFORMS else None
