"""Every operator whose derivative is not left to torch. `make sweep` looks for more. The first that applies counts."""

from functools import partial

import torch

from gradserve_curvature._exact import ctc, elementwise, layers, linalg, norms, reductions
from gradserve_curvature._exact.fault import IN_FORWARD_MODE, Fault, Formula
from gradserve_curvature._exact.refusals import REFUSALS
from gradserve_curvature._torch_internals import HIDDEN_OPERATORS as HIDDEN

_AFFINE = "input", "weight", "bias"
_BATCH_NORMS = "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", *HIDDEN["batch_norm"]

FAULTS: tuple[Fault, ...] = (
    # Wrong at first order, at some points
    Formula(("sinc",), 1, elementwise.sinc),
    Formula(("softshrink", "hardshrink"), 1, elementwise.identity, only_if=elementwise.shrinks_nothing),
    Formula(HIDDEN["det"], 1, linalg.det, ("A",), only_if=linalg.is_nearly_singular),
    Formula(HIDDEN["ctc_loss"], 1, ctc.ctc_loss, ("log_probs",), only_if=ctc.lacks_log_softmax),
    *(
        Formula(
            (f"max_unpool{axes}d",),
            1,
            partial(layers.max_unpool, axes=axes),
            only_if=partial(layers.has_shared_places, axes=axes),
        )
        for axes in (2, 3)
    ),
    # At second order
    Formula(HIDDEN["weight_norm"], 2, norms.weight_norm, ("v", "g")),
    Formula(("native_layer_norm",), 2, norms.layer_norm, _AFFINE, only_if=norms.varies_bias_alone, overrides=False),
    # Forward mode and `torch.func` get the math kernel.
    Formula(HIDDEN["attention"], 2, layers.attention, ("query", "key", "value", "attn_bias"), overrides=False),
    Formula(HIDDEN["embedding_bag"], 2, layers.embedding_bag, ("weight", "per_sample_weights")),
    Formula(("hardsigmoid",), 2, elementwise.hardsigmoid),
    Formula(("special_i1",), 2, elementwise.bessel_i1, only_if=elementwise.has_small_entries),
    *(  # older versions of torch have no derivative of these two
        Formula((name,), 2, function, only_if=elementwise.has_small_entries, overrides=torch.__version__ >= "2.16")
        for name, function in (
            ("special_modified_bessel_i1", elementwise.bessel_i1),
            ("special_bessel_j1", elementwise.bessel_j1),
        )
    ),
    Formula(HIDDEN["cdist"], 2, reductions.cdist, ("x1", "x2"), is_length=True),
    Formula(
        HIDDEN["cdist_by_products"],
        2,
        reductions.cdist,
        ("x1", "x2"),
        is_length=True,
        only_if=reductions.has_coinciding_points,
    ),
    Formula(HIDDEN["pdist"], 2, reductions.pdist, is_length=True),
    Formula(("prod", "prod.dim_int"), 2, reductions.prod, only_if=elementwise.has_small_entries),
    Formula(("cumprod",), 2, reductions.cumprod, only_if=elementwise.has_small_entries),
    # At third order
    Formula(("native_layer_norm",), 3, norms.layer_norm, _AFFINE),
    Formula(_BATCH_NORMS, 3, norms.batch_norm, _AFFINE),
    Formula(("native_group_norm",), 3, norms.group_norm, _AFFINE),
    Formula(HIDDEN["rms_norm"], 3, norms.rms_norm, ("input", "weight")),
    Formula(("convolution",), 3, layers.transposed_convolution, _AFFINE, only_if=layers.has_output_padding),
    # When forward mode's result is differentiated
    Formula(HIDDEN["softmax"], IN_FORWARD_MODE, reductions.softmax),
    Formula(HIDDEN["log_softmax"], IN_FORWARD_MODE, reductions.log_softmax),
    Formula(HIDDEN["masked_softmax"], IN_FORWARD_MODE, reductions.masked_softmax),
    Formula(("logsumexp",), IN_FORWARD_MODE, reductions.logsumexp),
    Formula(("logcumsumexp",), IN_FORWARD_MODE, reductions.logcumsumexp),
    Formula(("linalg_vector_norm",), IN_FORWARD_MODE, reductions.vector_norm, only_if=reductions.is_not_euclidean),
    Formula(("renorm",), IN_FORWARD_MODE, reductions.renorm),
    Formula(("glu",), IN_FORWARD_MODE, elementwise.glu),
    Formula(HIDDEN["det"], IN_FORWARD_MODE, linalg.det_by_factors),
    Formula(HIDDEN["slogdet"], IN_FORWARD_MODE, linalg.slogdet),
    Formula(HIDDEN["solve"], IN_FORWARD_MODE, linalg.solve),
    Formula(("cholesky_inverse",), IN_FORWARD_MODE, linalg.cholesky_inverse),
    Formula(("linalg_householder_product",), IN_FORWARD_MODE, linalg.householder_product),
    *REFUSALS,
)
