"""A small graph for each TFLite operator, as a function of a source of random tensors."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import OpResolverType
from flatbuffers import flexbuffers

from tests.tandem.tflite.files import (
    RELU,
    RELU6,
    RELU_N1_TO_1,
    SAME,
    TANH,
    VALID,
    Graph,
    Tensor,
    constant,
    filled,
    single,
)

ALL, FLOAT, BYTES, SIGNED = ("float32", "int8", "uint8"), ("float32",), ("int8", "uint8"), ("float32", "int8")
CASES = {}


@dataclass(frozen=True)
class Case:
    build: object
    dtype: str
    limits: dict

    def graphs(self, random):
        return graphs if isinstance(graphs := self.build(random), list) else [graphs]


def case(types, variants=None, **limits):
    """Registers a function for each type, and for each set of further arguments."""

    def register(function):
        for label, arguments in (variants or {"": {}}).items():
            for dtype in types:
                name = "-".join(filter(None, [function.__name__, label, dtype]))
                CASES[name] = Case(partial(function, **arguments), dtype, limits)
        return function

    return register


def named(*names):
    return {name: {"name": name} for name in names}


def window(stride=(1, 1), padding=SAME, activation=0, dilation=None):
    options = {"strideH": stride[0], "strideW": stride[1], "padding": padding, "fusedActivationFunction": activation}
    return options | ({"dilationHFactor": dilation[0], "dilationWFactor": dilation[1]} if dilation else {})


def add_conv(graph, r, x, outputs, taps=(3, 3), groups=1, **geometry):
    weights = r.weights(outputs, *taps, x.shape[-1] // groups, axis=0)
    inputs = [x, weights, r.bias(outputs, x, weights)]
    return graph.add("CONV_2D", inputs, r.result(shape=(1, 1, 1, outputs)), "Conv2D", **window(**geometry))


@case(
    ALL,
    {
        "strided": {"stride": (2, 3), "activation": RELU6},
        "dilated": {"taps": (2, 3), "dilation": (3, 2), "padding": VALID, "activation": RELU},
        "grouped": {"groups": 3, "taps": (4, 1), "activation": RELU_N1_TO_1},
    },
)
def conv(r, **options):
    graph = Graph(x := r(2, 10, 11, 6))
    add_conv(graph, r, x, 9, **options)
    return graph


@case(ALL)
def padded_conv(r):
    graph = Graph(x := r(1, 9, 8, 5))
    padded = graph.add("PAD", [x, [[0, 0], [1, 2], [0, 1], [0, 0]]], x.like((1, 12, 9, 5)))
    add_conv(graph, r, padded, 7, stride=(2, 2))
    return graph


@case(ALL, {"": {"times": 1, "stride": (2, 2)}, "multiplied": {"times": 3, "dilation": (2, 1), "activation": RELU}})
def depthwise(r, times, **geometry):
    x, weights = r(2, 9, 8, 5), r.weights(1, 3, 5, 5 * times, axis=3)
    inputs, options = [x, weights, r.bias(5 * times, x, weights)], window(**geometry)
    return single("DEPTHWISE_CONV_2D", inputs, r.result(2), "DepthwiseConv2D", depthMultiplier=times, **options)


@case(FLOAT)
def conv_3d(r):
    inputs = [r(1, 5, 6, 7, 3), r(2, 3, 2, 3, 4), r(4)]
    return single("CONV_3D", inputs, r.result(), "Conv3D", strideD=2, **window((1, 2)))


@case(
    ALL,
    {
        "overlapping": {"taps": (3, 4), "size": (10, 8), "stride": (2, 2), "activation": RELU},
        "valid": {"taps": (2, 5), "size": (10, 14), "stride": (2, 3), "padding": VALID},
        "gaps": {"taps": (1, 3), "size": (14, 4), "stride": (3, 1)},
    },
)
def transpose_conv(r, taps, size, **geometry):
    graph, weights = Graph(x := r(2, 5, 4, 3)), r.weights(5, *taps, 3, axis=0)
    inputs = [[2, *size, 5], weights, x, r.bias(5, x, weights)]
    graph.add("TRANSPOSE_CONV", inputs, r.result(2), "TransposeConv", **window(**geometry))
    return graph


@case(ALL, {"": {"axis": None, "keepNumDims": True}, "by_channel": {"axis": 0, "fusedActivationFunction": RELU}})
def fully_connected(r, axis, **options):
    x, weights = r(3, 7, 37), r.weights(19, 37, axis=axis)
    return single("FULLY_CONNECTED", [x, weights, r.bias(19, x, weights)], r.result(), "FullyConnected", **options)


@case(BYTES)
def fully_connected_with_ties(r):
    x, weights, y = r(40, 3), r.weights(9, 3), r.result()
    x.scale, weights.scale, y.scale = 0.5, 0.25, 16
    weights.value &= -16 if r.dtype == "int8" else 240
    return single("FULLY_CONNECTED", [x, weights, None], y, "FullyConnected")


@case(SIGNED, {"": {}, "adjoints": {"adjX": True, "adjY": True}})
def batch_matmul(r, **options):
    inputs = [r(2, 3, 7, 5), r(3, 9, 7)] if options else [r(2, 1, 5, 7), r(2, 3, 7, 9)]
    return single("BATCH_MATMUL", inputs, r.result(10), "BatchMatMul", given=2, **options)


POOLS = {
    "same": {"filterHeight": 3, "filterWidth": 2, **window((2, 1), SAME, RELU_N1_TO_1)},
    "valid": {"filterHeight": 2, "filterWidth": 3, **window((2, 2), VALID)},
    "global": {"filterHeight": 7, "filterWidth": 10, **window((1, 1), VALID)},
}


@case(ALL, POOLS)
def average_pool(r, **options):
    return single("AVERAGE_POOL_2D", [x := r(2, 7, 10, 19)], x.like(), "Pool2D", **options)


@case(ALL, POOLS)
def max_pool(r, **options):
    return single("MAX_POOL_2D", [x := r(2, 7, 10, 19)], x.like(), "Pool2D", **options)


@case(FLOAT)
def l2_pool(r):
    return single("L2_POOL_2D", [r(2, 7, 10, 3)], r.result(), "Pool2D", **POOLS["same"])


@case(ALL, named("ADD", "SUB", "MUL", "DIV"))
def arithmetic(r, name):
    x, y, row, scalar = r(3, 17, 21), r(3, 17, 21), r(21, span=3), r()
    if name == "DIV" and r.is_quantized:  # For a dividend near 0, LiteRT shifts by over 31 bits, and gives nonsense.
        for z in (x, y, row, scalar):
            z.value = np.where(np.abs(z.value.astype(int) - z.zero) < 16, z.zero + 16, z.value).astype(r.dtype)
    graph = Graph(x, y)
    pairs = {0: [x, y], RELU: [row, x], RELU6: [x, scalar]}
    return graph.giving(
        *(graph.add(name, z, r.result(), name.title(), fusedActivationFunction=i) for i, z in pairs.items())
    )


@case(SIGNED)
def squared_difference(r):
    return single("SQUARED_DIFFERENCE", [r(30, 17), r(17)], r.result(9), given=2)


@case(ALL, named("MAXIMUM", "MINIMUM"))
def extreme(r, name):
    graph = Graph(x := r(30, 17), y := r(30, 1, like=x))
    return graph.giving(*(graph.add(name, [x, other], x.like()) for other in (y, r(like=x))))


@case(ALL)
def comparisons(r):
    graph = Graph(x := r(30, 17), y := r(17))
    names = "EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "NOT_EQUAL"
    pairs = [(name, other) for name in names for other in (y, r(30, 17, like=x))]
    return graph.giving(*(graph.add(name, [x, other], Tensor(dtype="bool")) for name, other in pairs))


@case(FLOAT)
def other_binary(r):
    x, y = r(5, 7), r(5, 7)
    graph, y.value = Graph(x, y), np.abs(y.value) + 0.1
    results = [graph.add(name, [x, y], Tensor()) for name in ("ADD_N", "ATAN2", "FLOOR_DIV", "FLOOR_MOD")]
    return graph.giving(*results, graph.add("POW", [y, x], Tensor()))


@case(FLOAT)
def integers(r):
    graph = Graph(x := constant(r.rng.integers(-999, 999, (5, 7))), y := constant(r.rng.integers(1, 9, (5, 7))))
    names = "ADD", "BITWISE_XOR", "DIV", "FLOOR_DIV", "FLOOR_MOD", "MUL", "RIGHT_SHIFT"
    tables = {"ADD": "Add", "DIV": "Div", "MUL": "Mul"}
    results = [graph.add(name, [x, y], x.like(), tables.get(name)) for name in names]
    results += [graph.add(name, [x, [1]], x.like(), "Reducer") for name in ("MEAN", "SUM")]
    return graph.giving(*results, graph.add("CAST", [x], Tensor()), graph.add("CAST", [x], Tensor(dtype="bool")))


@case(FLOAT)
def booleans(r):
    graph = Graph(x := constant(r.rng.random((5, 3)) < 0.5, "bool"), y := constant(r.rng.random(3) < 0.5, "bool"))
    results = [graph.add(name, [x, y], x.like()) for name in ("LOGICAL_AND", "LOGICAL_OR")]
    results += [graph.add(name, [x, [1]], x.like(), "Reducer") for name in ("REDUCE_ALL", "REDUCE_ANY")]
    return graph.giving(*results, graph.add("LOGICAL_NOT", [x], x.like()))


@case(ALL)
def select(r):
    graph = Graph(condition := constant(r.rng.random(5) < 0.5, "bool"), x := r(5, 5), y := r(5, 5, like=x))
    return graph.giving(*(graph.add(name, [condition, x, y], x.like()) for name in ("SELECT", "SELECT_V2")))


def every_code(r, span=5, *, positive=False):
    x = r(16, 16, span=span)
    if r.is_quantized:
        x.value = np.arange(256).astype(r.dtype).reshape(16, 16)
    if positive:
        x.value = np.maximum(x.value, x.zero + 1 if r.is_quantized else 0.01).astype(r.dtype)
    return x


@case(ALL, named("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH"))
def activation(r, name):
    return single(name, [every_code(r, r.rng.choice([1, 5, 40]))], r.result(r.rng.choice([3, 20])))


@case(SIGNED, named("ABS", "ELU", "EXP"))
def signed_activation(r, name):
    return single(name, [every_code(r, 2)], r.result())


@case(SIGNED, named("LOG", "RSQRT", "SQRT"))
def positive_function(r, name):
    return single(name, [every_code(r, positive=True)], r.result())


@case(FLOAT)
def float_functions(r):
    graph = Graph(x := r(7, 9, span=5))
    names = "CEIL", "COS", "FLOOR", "NEG", "ROUND", "SIGN", "SIN", "SQUARE", "ZEROS_LIKE"
    return graph.giving(*(graph.add(name, [x], Tensor()) for name in names))


@case(ALL, {"": {"approximate": False}, "tanh": {"approximate": True}})
def gelu(r, **options):
    return single("GELU", [every_code(r)], r.result(), "Gelu", **options)


@case(ALL)
def leaky_relu(r):
    return single("LEAKY_RELU", [every_code(r)], r.result(), "LeakyRelu", alpha=r.rng.uniform(0.01, 0.5))


@case(ALL)
def prelu(r):
    return single("PRELU", [r(2, 9, 9, 7), r(1, 1, 7, span=1)], r.result(2))


def fixed(r, scale, zero):
    """A result whose quantisation its operator prescribes. The zero point is that of int8."""
    return Tensor((), r.dtype, scale, zero + 128 * (r.dtype == "uint8")) if r.is_quantized else Tensor()


@case(ALL, steps=1)
def squashing(r):
    graph = Graph(x := every_code(r))
    return graph.giving(
        graph.add("LOGISTIC", [x], fixed(r, 1 / 256, -128)),
        graph.add("TANH", [x], fixed(r, 1 / 128, 0)),
        graph.add("SOFTMAX", [x], fixed(r, 1 / 256, -128), "Softmax", beta=1.7),
        graph.add("LOG_SOFTMAX", [x], fixed(r, 1 / 16, 127), "LogSoftmax"),
    )


@case(ALL)
def l2_normalization(r):
    x = r(50, 13)
    x.value[0], x.value[1, 1:], x.value[1, 0] = x.zero, x.zero, x.zero + 1
    return single("L2_NORMALIZATION", [x], fixed(r, 1 / 128, 0), "L2Norm")


@case(FLOAT, kernels=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
def local_response_normalization(r):
    """The reference kernel leaves out the last tap of each window, which the optimised one and TensorFlow do not."""
    options = {"radius": 2, "bias": 1.5, "alpha": 0.3, "beta": 0.7}
    return single("LOCAL_RESPONSE_NORMALIZATION", [r(1, 3, 4, 9)], Tensor(), "LocalResponseNormalization", **options)


@case(BYTES)
def conversions(r):
    graph, codes = Graph(x := constant(r.rng.normal(size=(9, 31)), "float32")), r.result(2)
    graph.add("QUANTIZE", [x], codes)
    others = [Tensor((), "int8", 0.03, -5), Tensor((), "uint8", 0.007, 99)]
    results = [graph.add("QUANTIZE", [codes], y) for y in others]
    return graph.giving(codes, *results, graph.add("DEQUANTIZE", [codes], Tensor()))


@case(BYTES)
def quantize_ties(r):
    (y := r.result()).scale = 0.25
    return single("QUANTIZE", [constant(np.arange(-400, 400) / 8, "float32")], y)


AXES = {"image": {"axes": [1, 2], "keepDims": True}, "dropped": {"axes": [2, 1]}, "others": {"axes": [-1, 0, 3, 1]}}


@case(ALL, AXES)
def reductions(r, axes, **options):
    graph = Graph(x := r(2, 5, 7, 33))
    results = {"MEAN": r.result(0.7), "SUM": r.result(60), "REDUCE_MAX": x.like(), "REDUCE_MIN": x.like()}
    same = graph.add("MEAN", [x, axes], x.like(), "Reducer", **options)
    return graph.giving(same, *(graph.add(name, [x, axes], y, "Reducer", **options) for name, y in results.items()))


@case(FLOAT)
def products_and_scans(r):
    graph = Graph(x := r(4, 5))
    product = graph.add("REDUCE_PROD", [x, [0]], Tensor(), "Reducer")
    return graph.giving(product, graph.add("CUMSUM", [x, 1], Tensor(), "Cumsum", exclusive=True, reverse=True))


@case(ALL)
def ranking(r):
    graph = Graph(x := r(3, 5, 11))
    return graph.giving(
        graph.add("ARG_MAX", [x, [-1]], Tensor(dtype="int32"), "ArgMax", outputType=2),
        graph.add("ARG_MIN", [x, [1]], Tensor(dtype="int64"), "ArgMin", outputType=4),
        *graph.add("TOPK_V2", [x, 3], [x.like(), Tensor(dtype="int32")]),
    )


RESIZES = {"": {}, "corners": {"alignCorners": True}, "centres": {"halfPixelCenters": True}}


@case(ALL, RESIZES)
def nearest(r, **options):
    graph, sizes = Graph(x := r(2, 14, 26, 3)), ([28, 52], [46, 22], [1, 41])
    table = "ResizeNearestNeighbor"
    return graph.giving(*(graph.add("RESIZE_NEAREST_NEIGHBOR", [x, y], x.like(), table, **options) for y in sizes))


@case(ALL, RESIZES)
def bilinear(r, **options):
    graph, sizes = Graph(x := r(2, 5, 7, 3)), ([10, 14], [20, 7], [13, 4], [1, 29])
    return graph.giving(*(graph.add("RESIZE_BILINEAR", [x, y], x.like(), "ResizeBilinear", **options) for y in sizes))


@case(ALL)
def padding(r):
    graph, widths = Graph(x := r(2, 4, 5, 3)), [[0, 1], [3, 2], [0, 0], [1, 2]]
    return graph.giving(
        graph.add("PAD", [x, widths], x.like()),
        graph.add("PADV2", [x, widths, r(1, like=x)], x.like()),
        *(graph.add("MIRROR_PAD", [x, widths], x.like(), "MirrorPad", mode=mode) for mode in (0, 1)),
    )


@case(ALL)
def joining(r):
    graph = Graph(x := r(2, 3, 6), y := r(2, 3, 6, like=x))
    other = r(2, 7, 6, like=None if r.dtype == "uint8" else x)
    return graph.giving(
        graph.add("CONCATENATION", [x, other, y], x.like(), "Concatenation", axis=-2),
        graph.add("PACK", [x, y], x.like(), "Pack", valuesCount=2, axis=-1),
        *graph.add("UNPACK", [x], [x.like(), x.like(), x.like()], "Unpack", num=3, axis=1),
        *graph.add("SPLIT", [2, x], [x.like(), x.like()], "Split", numSplits=2),
        *graph.add("SPLIT_V", [x, [1, -1, 2], -1], [x.like(), x.like(), x.like()], "SplitV", numSplits=3),
    )


@case(ALL)
def views(r):
    graph = Graph(x := r(4, 1, 6, 5))
    masks = {"beginMask": 1, "endMask": 4, "shrinkAxisMask": 8}
    return graph.giving(
        graph.add("RESHAPE", [x, [-1, 10]], x.like()),
        graph.add("RESHAPE", [x], x.like(), "Reshape", newShape=[3, -1]),
        graph.add("SQUEEZE", [x], x.like(), "Squeeze", squeezeDims=[1]),
        graph.add("EXPAND_DIMS", [x, -1], x.like()),
        graph.add("TRANSPOSE", [x, [2, 0, 3, 1]], x.like()),
        graph.add("REVERSE_V2", [x, [2]], x.like()),
        graph.add("TILE", [x, [1, 2, 1, 3]], x.like()),
        graph.add("BROADCAST_TO", [x, [4, 3, 6, 5]], x.like()),
        graph.add("SLICE", [x, [1, 0, 2, 0], [2, 1, -1, 3]], x.like()),
        graph.add(
            "STRIDED_SLICE", [x, [2, 0, -2, -1], [99, 1, 0, 0], [2, 1, -2, 1]], x.like(), "StridedSlice", **masks
        ),
        graph.add("STRIDED_SLICE", [x, [0, 0, 1], [0, 0, 4], [1, 1, 2]], x.like(), "StridedSlice", **ELLIPSIS),
    )


ELLIPSIS = {"newAxisMask": 1, "ellipsisMask": 2}


@case(ALL)
def blocks(r):
    graph = Graph(x := r(6, 4, 6, 8))
    return graph.giving(
        graph.add("SPACE_TO_DEPTH", [x], x.like(), "SpaceToDepth", blockSize=2),
        graph.add("DEPTH_TO_SPACE", [x], x.like(), "DepthToSpace", blockSize=2),
        graph.add("SPACE_TO_BATCH_ND", [x, [3, 2], [[2, 0], [1, 1]]], x.like()),
        graph.add("BATCH_TO_SPACE_ND", [x, [3, 1], [[2, 1], [0, 1]]], x.like()),
    )


@case(ALL)
def gathers(r):
    graph = Graph(x := r(3, 4, 5, 2), indices := constant(r.rng.integers(0, 3, (3, 2))))
    return graph.giving(
        graph.add("GATHER", [x, indices], x.like(), "Gather", axis=1),
        graph.add("GATHER", [x, indices], x.like(), "Gather", axis=2, batchDims=1),
        graph.add("GATHER_ND", [x, indices], x.like()),
    )


@case(FLOAT)
def indexing(r):
    graph = Graph(x := r(3, 4, 5), indices := constant([2, 0, 1]))
    return graph.giving(
        graph.add("EMBEDDING_LOOKUP", [indices, r(7, 4)], Tensor()),
        graph.add("ONE_HOT", [indices, 2, r(), r()], Tensor(), "OneHot", axis=0),
        graph.add("REVERSE_SEQUENCE", [x, indices], Tensor(), "ReverseSequence", seqDim=2, batchDim=0),
        graph.add("DYNAMIC_UPDATE_SLICE", [x, r(2, 4, 3), indices], Tensor()),
        graph.add("SLICE", [x, indices, [1, 2, 3]], Tensor()),
    )


@case(FLOAT)
def sizes(r):
    graph, whole = Graph(x := r(3, 1, 5)), partial(Tensor, dtype="int32")
    shape = graph.add("SHAPE", [x], whole(), "Shape", outType=2)
    wider = graph.add("BROADCAST_ARGS", [shape, [4, 1]], whole())
    filled = graph.add("FILL", [wider, r()], Tensor())
    return graph.giving(shape, filled, graph.add("RANGE", [11, graph.add("RANK", [x], whole()), -3], whole()))


@case(FLOAT)
def narrow_weights(r):
    graph = Graph(x := r(3, 7))
    halves = graph.add("DEQUANTIZE", [constant(r.rng.normal(size=(5, 7)), "float16")], Tensor((5, 7)))
    codes = constant(r.rng.integers(-127, 128, (5, 7)), "int8", r.rng.uniform(0.01, 0.02, 5))
    both = halves, graph.add("DEQUANTIZE", [codes], Tensor((5, 7)))
    return graph.giving(*(graph.add("FULLY_CONNECTED", [x, y, None], Tensor(), "FullyConnected") for y in both))


@case(("int8",))
def packed_weights(r):
    x, weights = r(3, 8), r.weights(5, 8, span=4)
    weights.value, weights.fields = weights.value.reshape(-1)[:20], {"type": 17}
    return single("FULLY_CONNECTED", [x, weights, None], r.result(), "FullyConnected")


@case(("int8",), tolerance=2e-2)
def hybrid(r):
    """LiteRT rounds the activations to 8 bits as well, which Tandem does not."""
    graph = Graph(x := constant(r.rng.uniform(-1, 1, (1, 6, 5, 8)), "float32"))
    bias = constant(r.rng.normal(size=8), "float32")
    return graph.giving(
        graph.add("CONV_2D", [x, r.weights(8, 3, 3, 8, axis=0), bias], Tensor(), "Conv2D", **window()),
        graph.add(
            "DEPTHWISE_CONV_2D", [x, r.weights(1, 3, 3, 8, axis=3), bias], Tensor(), "DepthwiseConv2D", **window()
        ),
        graph.add("FULLY_CONNECTED", [x, r.weights(8, 40), bias], Tensor(), "FullyConnected"),
        graph.add("EMBEDDING_LOOKUP", [[3, 1], r.weights(5, 4)], Tensor()),
    )


def variable(*shape, like=None):
    x = like.like(shape) if like else Tensor(shape)
    x.fields = {"isVariable": True}
    return x


@case(FLOAT, calls=3)
def rnn(r):
    graph = Graph(x := r(2, 5), xs := r(2, 4, 5))
    weights, options = [r.weights(3, 5), r.weights(3, 3), r(3)], {"fusedActivationFunction": TANH}
    return graph.giving(
        graph.add("RNN", [x, *weights, variable(2, 3)], Tensor(), "RNN", **options),
        graph.add("UNIDIRECTIONAL_SEQUENCE_RNN", [xs, *weights, variable(2, 3)], Tensor(), "SequenceRNN", **options),
    )


def lstm_graph(inputs, y, **options):
    if len(inputs[0].shape) == 2:
        return single("LSTM", inputs, y, "LSTM", **options)
    return single("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, y, "UnidirectionalSequenceLSTM", **options)


LSTMS = {
    "": {"shape": (2, 6, 5), "timeMajor": False},
    "everything": {"shape": (6, 2, 5), "extras": True, "timeMajor": True, "cellClip": 0.8, "projClip": 0.5},
    "step": {"shape": (2, 5), "coupled": True},
}


@case(FLOAT, LSTMS, calls=2)
def lstm(r, shape, *, extras=False, coupled=False, **options):
    def gates(*shape, count=4, wanted=True):
        return [r(*shape, span=0.7) if wanted and (i or not coupled) else None for i in range(count)]

    hidden = 3 if extras else 7
    inputs = [r(*shape), *gates(7, 5), *gates(7, hidden), *gates(7, count=3, wanted=extras), *gates(7)]
    inputs += [r(3, 7), r(3)] if extras else [None, None]
    inputs += [variable(2, hidden), variable(2, 7), *gates(7, wanted=extras)]
    return lstm_graph(inputs, Tensor(), fusedActivationFunction=TANH, **options)


@case(
    ("int8",),
    {"": {"cell": 2**-11}, "fine": {"cell": 2**-14, "cellClip": 1.2}, "step": {"cell": 2**-12, "shape": (3, 5)}},
    calls=2,
)
def integer_lstm(r, cell, shape=(3, 9, 5), **options):
    x, y = r(*shape), r.result(0.7)
    weights = [r.weights(7, size, span=1.5) for size in (5, 7) for _ in range(4)]
    inputs = [x, *weights, None, None, None, *(r.bias(7, x, w) for w in weights[:4]), None, None]
    inputs += [variable(3, 7, like=y), variable(3, 7, like=Tensor((), "int16", cell)), None, None, None, None]
    options |= {"fusedActivationFunction": TANH, "intermediates": [y.like() for _ in range(5)]}
    return lstm_graph(inputs, y, **options)


@case(SIGNED, calls=5)
def svdf(r):
    filters, bias, state = r(6, 4), r(3), variable(2, 24)
    if r.is_quantized:
        filters = constant(r.rng.integers(-500, 500, (6, 4)), "int16", 0.002)
        bias, state = constant([900, -70_000, 5], "int32", 2e-6), variable(2, 24, like=Tensor((), "int16", 0.001))
    inputs = [r(2, 5), r.weights(6, 5), filters, bias, state]
    return single("SVDF", inputs, r.result(2), "SVDF", rank=2, fusedActivationFunction=RELU)


def handle(graph, name):
    return graph.add("VAR_HANDLE", [], Tensor(dtype="resource"), "VarHandle", container="", sharedName=name)


@case(SIGNED, calls=4)
def streaming(r):
    """A convolution over a ring of past frames, which CALL_ONCE fills."""
    main, first = Graph(x := r(1, 1, 1, 5)), Graph()
    first.add("ASSIGN_VARIABLE", [handle(first, "ring"), r(1, 2, 1, 5, like=x)], [])
    main.add("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    past = main.add("READ_VARIABLE", [ring := handle(main, "ring")], x.like((1, 2, 1, 5)))
    frames = main.add("CONCATENATION", [past, x], x.like((1, 3, 1, 5)), "Concatenation", axis=1)
    main.add(
        "ASSIGN_VARIABLE", [ring, main.add("SLICE", [frames, [0, 1, 0, 0], [1, 2, 1, 5]], past.like(past.shape))], []
    )
    add_conv(main, r, frames, 7, (3, 1), padding=VALID)
    return [main, first]


@case(FLOAT, calls=2)
def branch(r):
    main = Graph(x := constant([-1, 2], "float32"), y := r(3))
    condition = main.add("LESS", [main.add("SLICE", [x, [0], [1]], Tensor((1,))), r(span=0.5)], Tensor((1,), "bool"))
    main.add("IF", [condition, y], Tensor((3,)), "If", thenSubgraphIndex=1, elseSubgraphIndex=2)
    return [main, *(single(name, [Tensor((3,))], Tensor((3,))) for name in ("SIN", "ABS"))]


@case(FLOAT, {"": {"updates": True}, "concatenating": {"updates": False}})
def loop(r, updates):
    """An RNN as the converter writes one, with either of its two ways to put a step's output in a list."""
    whole = partial(Tensor, dtype="int32")

    def ports():
        return [whole(), Tensor((2, 3)), Tensor((4, 2, 3)), Tensor((4, 2, 3)), Tensor((3, 3))]

    main, test, body = Graph(xs := r(4, 2, 3)), Graph(*ports()), Graph(*ports())
    first = [0, r(2, 3), r(4, 2, 3), xs, r(3, 3)]
    last = main.add("WHILE", first, ports(), "While", condSubgraphIndex=1, bodySubgraphIndex=2)
    test.add("LESS", [test.inputs[0], 4], Tensor(dtype="bool"))
    i, hidden, ys, xs, weights = body.inputs
    mixed = body.add("FULLY_CONNECTED", [hidden, weights, None], Tensor(), "FullyConnected")
    summed = body.add("ADD", [mixed, body.add("GATHER", [xs, i], Tensor(), "Gather")], Tensor(), "Add")
    hidden, after = body.add("TANH", [summed], Tensor((2, 3))), body.add("ADD", [i, 1], whole(), "Add")

    def led_by(scalar, rest):
        parts = [body.add("RESHAPE", [scalar, [1]], whole()), rest]
        return body.add("CONCATENATION", parts, whole(), "Concatenation")

    row = body.add("EXPAND_DIMS", [hidden, 0], Tensor())
    if updates:
        ys = body.add("DYNAMIC_UPDATE_SLICE", [ys, row, led_by(i, [0, 0])], Tensor((4, 2, 3)))
    else:
        before = body.add("SLICE", [ys, [0, 0, 0], led_by(i, [-1, -1])], Tensor())
        later = body.add("SLICE", [ys, led_by(after, [0, 0]), [-1, -1, -1]], Tensor())
        ys = body.add("CONCATENATION", [before, row, later], Tensor((4, 2, 3)), "Concatenation")
    return [main.giving(*last[1:3]), test, body.giving(after, hidden, ys, xs, weights)]


@case(FLOAT, calls=3)
def variable_in_a_loop(r):
    """The loop adds the input to a variable twice. It is given the variable's handle."""

    def ports():
        return [Tensor(dtype="int32"), Tensor(dtype="resource"), Tensor((3,))]

    main, first, test, body = Graph(x := r(3)), Graph(), Graph(*ports()), Graph(*ports())
    first.add("ASSIGN_VARIABLE", [handle(first, "total"), r(3)], [])
    main.add("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    last = main.add("WHILE", [0, handle(main, "total"), x], ports(), "While", condSubgraphIndex=2, bodySubgraphIndex=3)
    main.add("READ_VARIABLE", [last[1]], Tensor((3,)))
    test.add("LESS", [test.inputs[0], 2], Tensor(dtype="bool"))
    i, total, x = body.inputs
    summed = body.add("ADD", [body.add("READ_VARIABLE", [total], Tensor((3,))), x], Tensor((3,)), "Add")
    body.add("ASSIGN_VARIABLE", [total, summed], [])
    return [main, first, test, body.giving(body.add("ADD", [i, 1], i.like(), "Add"), total, x)]


@case(FLOAT)
def composite(r):
    main = single("STABLEHLO_COMPOSITE", [r(3)], Tensor((3,)), "StableHLOComposite", **COMPOSITE)
    return [main, single("SIN", [Tensor((3,))], Tensor((3,)))]


COMPOSITE = {"name": "sine", "decompositionSubgraphIndex": 1, "compositeAttributes": list(flexbuffers.Dumps({}))}


@case(("float32", "uint8"))
def detection(r):
    anchors = constant(np.hstack([r.rng.uniform(0, 1, (40, 2)), r.rng.uniform(0.3, 0.6, (40, 2))]), "float32")
    if r.is_quantized:
        anchors = constant(anchors.value * 255, "uint8", 1 / 255)
    options = {"max_detections": 8, "max_classes_per_detection": 1, "num_classes": 3}
    options |= {"nms_score_threshold": 0.1, "nms_iou_threshold": 0.3}
    options |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    inputs, outputs = [r(1, 40, 4), r(1, 40, 4), anchors], [Tensor(), Tensor(), Tensor(), Tensor()]
    return single("TFLite_Detection_PostProcess", inputs, outputs, given=2, custom=list(flexbuffers.Dumps(options)))


@case(FLOAT)
def sparse_weights(r):
    """A matrix of 4×6 with three blocks of 2×3."""
    levels = [dense_level(2), sparse_level([0, 1, 3], [1, 0, 1]), dense_level(2), dense_level(3)]
    sparsity = filled(schema.SparsityParametersT(), traversalOrder=[0, 1, 2, 3], blockMap=[0, 1], dimMetadata=levels)
    graph, weights = Graph(x := r(5, 6)), Tensor((4, 6), value=r(18).value, fields={"sparsity": sparsity})
    graph.add("FULLY_CONNECTED", [x, graph.add("DENSIFY", [weights], Tensor((4, 6))), None], Tensor(), "FullyConnected")
    return graph


def dense_level(size):
    return filled(schema.DimensionMetadataT(), denseSize=size)


def sparse_level(*vectors):
    segments, indices = (filled(schema.Int32VectorT(), values=values) for values in vectors)
    kinds = {"format": 1, "arraySegmentsType": 1, "arrayIndicesType": 1}
    return filled(schema.DimensionMetadataT(), arraySegments=segments, arrayIndices=indices, **kinds)
