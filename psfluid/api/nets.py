"""`fluid.nets`: common combinations of layers."""

from collections.abc import Sequence
from typing import Any

from psfluid.api import layers
from psfluid.api.layers.networks import Pair
from psfluid.api.variable import Variable

__all__ = ["glu", "img_conv_group", "scaled_dot_product_attention", "sequence_conv_pool", "simple_img_conv_pool"]


def simple_img_conv_pool(
    input: Variable,
    num_filters: int,
    filter_size: Pair,
    pool_size: Pair,
    pool_stride: Pair,
    pool_padding: Any = 0,
    pool_type: str = "max",
    global_pooling: bool = False,
    conv_stride: Pair = 1,
    conv_padding: Any = 0,
    conv_dilation: Pair = 1,
    conv_groups: int = 1,
    param_attr: Any = None,
    bias_attr: Any = None,
    act: str | None = None,
    use_cudnn: bool = True,
) -> Variable:
    """`conv2d`, then `pool2d`."""
    sliding = conv_stride, conv_padding, conv_dilation
    features = layers.conv2d(
        input, num_filters, filter_size, *sliding, conv_groups, param_attr, bias_attr, use_cudnn, act
    )
    return layers.pool2d(features, pool_size, pool_type, pool_stride, pool_padding, global_pooling)


def img_conv_group(
    input: Variable,
    conv_num_filter: Sequence[int],
    pool_size: Pair,
    conv_padding: Any = 1,
    conv_filter_size: Any = 3,
    conv_act: str | None = None,
    param_attr: Any = None,
    conv_with_batchnorm: Any = False,
    conv_batchnorm_drop_rate: Any = 0.0,
    pool_stride: Pair = 1,
    pool_type: str = "max",
    use_cudnn: bool = True,
) -> Variable:
    """Several `conv2d`, each perhaps with `batch_norm` and `dropout`, then `pool2d`. A list has an item for each."""
    settings = conv_filter_size, conv_padding, param_attr, conv_with_batchnorm, conv_batchnorm_drop_rate
    lists = [each if isinstance(each, list | tuple) else [each] * len(conv_num_filter) for each in settings]
    if any(len(items) != len(conv_num_filter) for items in lists):
        raise ValueError(f"a list of settings needs an item for each of the {len(conv_num_filter)} convolutions")
    x = input
    for filters, size, padding, attr, normalized, drop_rate in zip(conv_num_filter, *lists, strict=True):
        x = layers.conv2d(x, filters, size, padding=padding, param_attr=attr, act=None if normalized else conv_act)
        if normalized:
            x = layers.batch_norm(x, conv_act)
            x = layers.dropout(x, drop_rate) if drop_rate else x
    return layers.pool2d(x, pool_size, pool_type, pool_stride)


def sequence_conv_pool(
    input: Variable,
    num_filters: int,
    filter_size: int,
    param_attr: Any = None,
    act: str | None = "sigmoid",
    pool_type: str = "max",
    bias_attr: Any = None,
) -> Variable:
    """`sequence_conv`, then `sequence_pool`."""
    features = layers.sequence_conv(
        input, num_filters, filter_size, param_attr=param_attr, bias_attr=bias_attr, act=act
    )
    return layers.sequence_pool(features, pool_type)


def glu(input: Variable, dim: int = -1) -> Variable:
    """The first half along `dim`, gated by the sigmoid of the second: Dauphin and others, 2017."""
    values, gates = layers.split(input, 2, dim)
    return layers.elementwise_mul(values, layers.sigmoid(gates))


def scaled_dot_product_attention(
    queries: Variable, keys: Variable, values: Variable, num_heads: int = 1, dropout_rate: float = 0.0
) -> Variable:
    """Attention over [batch, steps, features]: Vaswani and others, 2017. Several heads each project their inputs."""
    if any(len(x.shape) != 3 or x.shape[-1] % num_heads for x in (queries, keys, values)):
        raise ValueError(f"queries, keys and values must be [batch, steps, a multiple of {num_heads} features]")

    def by_head(x: Variable) -> Variable:
        projected = layers.fc(x, x.shape[-1], num_flatten_dims=2)
        return layers.transpose(layers.reshape(projected, [0, 0, num_heads, x.shape[-1] // num_heads]), [0, 2, 1, 3])

    q, k, v = (by_head(x) if num_heads > 1 else x for x in (queries, keys, values))
    weights = layers.softmax(layers.matmul(layers.scale(q, k.shape[-1] ** -0.5), k, transpose_y=True))
    attended = layers.matmul(layers.dropout(weights, dropout_rate) if dropout_rate else weights, v)
    if num_heads == 1:
        return attended
    return layers.reshape(layers.transpose(attended, [0, 2, 1, 3]), [0, 0, values.shape[-1]])
