"""The operators that a snapshot may run. None of them accesses a file or runs other code."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from keepstep.runtime.errors import UnsupportedError

# Each name also allows its in-place form, and every overload of both.
_ELEMENTWISE = """
abs absolute acos acosh add addcdiv addcmul angle arccos arccosh arcsin arcsinh arctan arctan2
arctanh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
bitwise_right_shift bitwise_xor ceil clamp clamp_max clamp_min clip complex conj conj_physical
copysign cos cosh deg2rad digamma div divide eq erf erfc erfinv exp exp2 expm1 fix float_power floor
floor_divide fmax fmin fmod frac frexp gcd ge greater greater_equal gt heaviside hypot i0 igamma
igammac imag isclose isfinite isin isinf isnan isneginf isposinf isreal lcm ldexp le lerp less
less_equal lgamma log log10 log1p log2 logaddexp logaddexp2 logical_and logical_not logical_or
logical_xor logit lt maximum minimum mul multiply mvlgamma nan_to_num ne neg negative nextafter
not_equal polar polygamma positive pow rad2deg real reciprocal remainder round rsqrt rsub sgn sign
signbit sin sinc sinh sqrt square sub subtract tan tanh true_divide trunc where xlogy __and__ __or__
__xor__ __iand__ __ior__ __ixor__ __lshift__ __rshift__ __ilshift__ __irshift__ special_digamma
special_entr special_erf special_erfc special_erfcx special_erfinv special_exp2 special_expit
special_expm1 special_gammainc special_gammaincc special_gammaln special_i0 special_i0e special_i1
special_i1e special_log1p special_log_ndtr special_log_softmax special_logit special_logsumexp
special_multigammaln special_ndtr special_ndtri special_polygamma special_psi special_round
special_sinc special_softmax special_xlog1py special_xlogy special_zeta
"""
_REDUCTIONS = """
all allclose amax amin aminmax any argmax argmin argsort argwhere bincount bucketize corrcoef
count_nonzero cov cummax cummin cumprod cumsum cumulative_trapezoid diff dist equal frobenius_norm
gradient histc kthvalue logcumsumexp logsumexp max mean median min mode msort nanmean nanmedian
nanquantile nansum nonzero nonzero_numpy nonzero_static norm prod quantile renorm searchsorted
segment_reduce sort std std_mean sum sum_to_size topk trapezoid unique_consecutive unique_dim
_unique2 var var_mean
"""
_SHAPES = """
adjoint alias as_strided atleast_1d atleast_2d atleast_3d block_diag broadcast_tensors broadcast_to
cartesian_prod cat chunk clone column_stack combinations concat concatenate contiguous copy detach
diag diag_embed diagflat diagonal diagonal_scatter dsplit dstack expand expand_as flatten flip
fliplr flipud gather hsplit hstack index index_add index_copy index_fill index_put index_reduce
index_select mH mT masked_fill masked_scatter masked_select matrix_H meshgrid moveaxis movedim
narrow narrow_copy numpy_T permute put ravel repeat repeat_interleave reshape reshape_as
resolve_conj resolve_neg roll rot90 row_stack scatter scatter_add scatter_reduce select
select_scatter slice slice_scatter split split_with_sizes squeeze stack swapaxes swapdims t take
take_along_dim tensor_split tile to transpose tril triu type_as unbind unflatten unfold unsafe_chunk
unsafe_split unsqueeze view view_as view_as_complex view_as_real vsplit vstack _to_copy _unsafe_view
"""
_FACTORIES = """
arange bartlett_window blackman_window empty empty_like eye fill fill_diagonal full full_like
hamming_window hann_window kaiser_window lift_fresh lift_fresh_copy linspace logspace new_empty
new_full new_ones new_zeros one_hot ones ones_like scalar_tensor tril_indices triu_indices zero
zeros zeros_like bernoulli binomial cauchy exponential geometric log_normal multinomial normal
poisson rand rand_like randint randint_like randn randn_like random randperm uniform
_sample_dirichlet _standard_gamma
"""
_ALGEBRA = """
addbmm addmm addmv addr baddbmm bmm cdist cholesky cholesky_inverse cholesky_solve cross det dot
einsum ger inner inverse kron logdet matmul matrix_exp matrix_power mm mv outer pdist pinverse
slogdet svd tensordot trace triangular_solve vander vdot linalg_cholesky linalg_cholesky_ex
linalg_cond linalg_cross linalg_det linalg_diagonal linalg_eig linalg_eigh linalg_eigvals
linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex linalg_lstsq linalg_lu
linalg_lu_factor linalg_lu_solve linalg_matmul linalg_matrix_exp linalg_matrix_norm
linalg_matrix_power linalg_matrix_rank linalg_multi_dot linalg_norm linalg_pinv linalg_qr
linalg_slogdet linalg_solve linalg_solve_ex linalg_solve_triangular linalg_svd linalg_svdvals
linalg_vander linalg_vecdot linalg_vector_norm fft_fft fft_fft2 fft_fftfreq fft_fftn fft_fftshift
fft_hfft fft_ifft fft_ifft2 fft_ifftn fft_ifftshift fft_ihfft fft_irfft fft_irfft2 fft_irfftn
fft_rfft fft_rfft2 fft_rfftfreq fft_rfftn istft stft
"""
_LAYERS = """
adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d
adaptive_max_pool3d affine_grid_generator alpha_dropout avg_pool1d avg_pool2d avg_pool3d batch_norm
bilinear celu channel_shuffle col2im constant_pad_nd conv1d conv2d conv3d conv_transpose1d
conv_transpose2d conv_transpose3d convolution cosine_similarity dropout elu embedding embedding_bag
embedding_renorm feature_alpha_dropout feature_dropout fractional_max_pool2d fractional_max_pool3d
gelu glu grid_sampler group_norm gru gru_cell hardshrink hardsigmoid hardswish hardtanh im2col
instance_norm layer_norm leaky_relu linear log_sigmoid log_softmax lstm lstm_cell max_pool1d
max_pool1d_with_indices max_pool2d max_pool2d_with_indices max_pool3d max_pool3d_with_indices
max_unpool2d max_unpool3d mish native_batch_norm native_dropout native_group_norm native_layer_norm
pad pad_sequence pairwise_distance pixel_shuffle pixel_unshuffle prelu reflection_pad1d
reflection_pad2d reflection_pad3d relu relu6 replication_pad1d replication_pad2d replication_pad3d
rms_norm rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell rrelu scaled_dot_product_attention selu
sigmoid silu softmax softplus softshrink threshold upsample_bicubic2d upsample_bilinear2d
upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
_upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d
_upsample_nearest_exact3d _log_softmax _softmax _weight_norm
"""
_LOSSES = """
binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy_loss
ctc_loss hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss
multi_margin_loss multilabel_margin_loss nll_loss nll_loss_nd poisson_nll_loss smooth_l1_loss
soft_margin_loss triplet_margin_loss
"""
_SCALARS = """
item is_nonzero sym_constrain_range sym_constrain_range_for_size sym_numel sym_size sym_stride
sym_storage_offset _assert_async _assert_scalar _is_all_true _is_any_true _local_scalar_dense
"""
_GROUPS = (_ELEMENTWISE, _REDUCTIONS, _SHAPES, _FACTORIES, _ALGEBRA, _LAYERS, _LOSSES, _SCALARS)
ATEN = frozenset(name for group in _GROUPS for name in group.split())

_OF_OPERATOR = """
add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ or_ getitem
"""
_OF_MATH = "ceil floor trunc sqrt log2"
_OF_TORCH = "sym_max sym_min sym_not sym_int sym_float sym_ite sym_sum"
# For sizes and other plain numbers.
PYTHON: dict[str, Callable[..., Any]] = {
    **{f"python.{name}": getattr(operator, name) for name in _OF_OPERATOR.split()},
    **{f"python.{name}": getattr(math, name) for name in _OF_MATH.split()},
    **{f"python.{name}": getattr(torch, name) for name in _OF_TORCH.split()},
    "python.round": round,
}


def find(name: str) -> Callable[..., Any]:
    """The operator with a name like `aten.add.Tensor` or `python.mul`."""
    if name in PYTHON:
        return PYTHON[name]
    if name == "aten.view.default":
        # A kernel's output has other strides on another device, which may allow no view.
        name = "aten.reshape.default"
    space, _, rest = name.partition(".")
    base, _, overload = rest.partition(".")
    if space != "aten" or not (base in ATEN or base.removesuffix("_") in ATEN):
        raise UnsupportedError(f"The operator {name} is not among those that a snapshot may run.")
    packet = getattr(torch.ops.aten, base, None)
    if packet is None or overload not in packet.overloads():
        raise UnsupportedError(f"PyTorch {torch.__version__} has no operator {name}.")
    return getattr(packet, overload)  # type: ignore[no-any-return]
