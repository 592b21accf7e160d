"""The layers and losses as functions."""

from tandem.functions import elu, gelu, relu, selu, sigmoid, silu, tanh
from tandem.nn.attention import scaled_dot_product_attention
from tandem.nn.convolution import conv1d, conv2d, conv_transpose1d, conv_transpose2d
from tandem.nn.layers import dropout, embedding, linear, log_softmax, one_hot, pad, softmax
from tandem.nn.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    kl_div,
    l1_loss,
    mse_loss,
    nll_loss,
)
from tandem.nn.normalization import batch_norm, layer_norm, rms_norm
from tandem.nn.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    avg_pool1d,
    avg_pool2d,
    fractional_max_pool2d,
    max_pool1d,
    max_pool2d,
    pool,
)
from tandem.nn.windows import Windows

__all__ = [
    "Windows", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_max_pool1d", "adaptive_max_pool2d", "avg_pool1d",
    "avg_pool2d", "batch_norm", "binary_cross_entropy", "binary_cross_entropy_with_logits", "conv1d", "conv2d",
    "conv_transpose1d", "conv_transpose2d", "cross_entropy", "dropout", "elu", "embedding", "fractional_max_pool2d",
    "gelu", "kl_div", "l1_loss", "layer_norm", "linear", "log_softmax", "max_pool1d", "max_pool2d", "mse_loss",
    "nll_loss", "one_hot", "pad", "pool", "relu", "rms_norm", "scaled_dot_product_attention", "selu", "sigmoid", "silu",
    "softmax", "tanh",
]  # fmt: skip
