"""Chooses the tensors that are int8.

A node is computed in integers if it can be, from layers' results, and if a layer reads it through other such nodes. So
a convolutional network is in integers throughout, while a transformer's residual stream, which reaches layers only
through a norm, stays float.
"""

from collections.abc import Mapping
from enum import IntEnum, auto

from tandem.compiler.composites.attention import Attention
from tandem.compiler.composites.broadcasts import VIEWS, Constants
from tandem.compiler.composites.reduce_window import ReduceWindow
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.control import all_graphs
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Graph, Node
from tandem.compiler.ir.primitives import Broadcast, Cast, Elementwise, MatMul, Permute, Reduce, Reshape
from tandem.compiler.passes.quantization.movement import moved_operands
from tandem.compiler.passes.simplify import FEW_ELEMENTS
from tandem.quantization.layers import Layer


class _Form(IntEnum):
    """What a node is in terms of the integers before it, which decides how it is requantised."""

    LINEAR = auto()
    CLAMPED = auto()
    """Linear, and then ReLU or a clip, which become the bounds of saturation."""
    TABLE = auto()
    """Any other function of one tensor, which is looked up from that tensor's codes."""
    MOVED = auto()
    """Elements of other tensors, whose encoding it shares."""


def source_of(node: Node) -> Node:
    """The tensor that a node only rearranges, repeats or converts."""
    while isinstance(node.op, Reshape | Permute | Broadcast) or _converts(node):
        (node,) = node.inputs
    return node


def before_reshaping(node: Node) -> Node:
    """The tensor that a node only converts, or reshapes with its last axis kept."""
    while _converts(node) or (isinstance(node.op, Reshape) and node.shape[-1:] == node.inputs[0].shape[-1:]):
        (node,) = node.inputs
    return node


def _converts(node: Node) -> bool:
    return isinstance(node.op, Cast) and node.dtype in dtypes.FLOATS and node.inputs[0].dtype in dtypes.FLOATS


class Placement:
    """Where a prepared graph and its regions are quantised.

    With `mixed_inputs` the device multiplies floats by int8 weights as fast as it does codes. A transformer's
    activations are then left in floats, since to round them after each norm would only cost time and accuracy.
    """

    def __init__(self, graph: Graph, layers: Mapping[Node, Layer], *, mixed_inputs: bool) -> None:
        self.layers, self._mixed_inputs = layers, mixed_inputs
        self.weight_only: dict[Node, list[Layer]] = {}
        """The floats that matmuls read as they are, each with those matmuls."""
        self.coded: set[Node] = set()
        """The tensors that have one encoding for all their elements."""
        self.smoothed: set[Node] = set()
        """The float operands of matmuls, which are scaled and shifted by channel as they are quantised."""
        self.wanted: set[Node] = set()
        """The nodes on the way from layers to codes."""
        self._constants = Constants()
        self._forms: dict[Node, _Form] = {}
        self._needs: dict[Node, list[Node]] = {}
        """The tensors whose codes a node is computed from directly."""
        self._continues: dict[Node, Node] = {}
        """The node whose linear form a node carries on, with no rounding between."""
        self._arguments: dict[Node, Node] = {}
        """The tensor that a node is an elementwise function of."""
        self._from_matmuls: set[Node] = set()
        self._representatives: dict[Node, Node] = {}
        regions = list(dict.fromkeys(all_graphs(graph)))
        self._has_attention = any(self._is_attention(node) for region in regions for node in region.nodes)
        self._images = {source_of(x.operand) for x in layers.values() if not isinstance(x.op, MatMul)}
        for region in regions:
            for node in region.nodes:
                self._classify(node)
            self._demand(region)

    def is_integer(self, node: Node) -> bool:
        """Whether a node can be computed from codes. If not, it is quantised only for those who need its codes."""
        return node in self._forms

    def is_weight_only(self, layer: Layer) -> bool:
        return self._mixed_inputs and self._has_attention and self._reads_floats(layer)

    def stays_float(self, layer: Layer) -> bool:
        """Whether a layer's weights are so few that the compiler would make floats of them again."""
        return self.is_weight_only(layer) and layer.weights.size <= FEW_ELEMENTS

    def representative(self, node: Node) -> Node:
        """One tensor for all that share an encoding."""
        while node in self._representatives:
            node = self._representatives[node]
        return node

    def _is_attention(self, node: Node) -> bool:
        is_product = isinstance(node.op, MatMul) and not any(x in self._constants for x in node.inputs)
        return is_product or isinstance(node.op, Attention)

    def _has_codes(self, node: Node) -> bool:
        return node.dtype in dtypes.FLOATS and (node in self._forms or source_of(node) in self._images)

    def _reads_floats(self, layer: Layer) -> bool:
        return isinstance(layer.op, MatMul) and source_of(layer.operand) not in self._forms

    def _classify(self, node: Node) -> None:
        tensors = [x for x in node.inputs if x not in self._constants]
        if node in self.layers and self.is_weight_only(layer := self.layers[node]):
            if not self.stays_float(layer):
                self.weight_only.setdefault(before_reshaping(layer.operand), []).append(layer)
        elif node in self.layers:
            self._forms[node] = _Form.LINEAR
            if isinstance(self.layers[node].op, MatMul):
                self._from_matmuls.add(node)
        elif not any(x in self._forms for x in tensors):
            return
        elif isinstance(node.op, VIEWS):
            self._after(node, tensors[0], moves=True)
        elif isinstance(node.op, Elementwise | Cast):
            self._classify_elementwise(node, tensors)
        elif any(x in self._forms for x in moved_operands(node)) and node.dtype in dtypes.FLOATS:
            self._forms[node], self._needs[node] = _Form.MOVED, [x for x in moved_operands(node) if x in tensors]
        elif self._is_sum(node) and tensors[0] in self._forms:
            self._forms[node], self._needs[node] = _Form.LINEAR, tensors

    def _is_sum(self, node: Node) -> bool:
        if isinstance(node.op, Reduce):
            return node.op.fn is Fn.ADD and isinstance(node.inputs[0].shape[node.op.axis], int)
        return isinstance(node.op, ReduceWindow) and node.op.fn is Fn.ADD

    def _after(self, node: Node, x: Node, *, moves: bool = False) -> None:
        """Classifies a view of x, or its scaling by channel."""
        if self._forms[x] is _Form.LINEAR:
            self._forms[node], self._continues[node] = _Form.LINEAR, x
        else:
            self._forms[node], self._needs[node] = _Form.MOVED if moves else _Form.LINEAR, [x]
        if x in self._from_matmuls:
            self._from_matmuls.add(node)

    def _classify_elementwise(self, node: Node, tensors: list[Node]) -> None:
        fn = node.op.fn if isinstance(node.op, Elementwise) else None
        constants = [x for x in node.inputs if x not in tensors]
        arguments = {self._arguments.get(x, x) for x in tensors}
        is_affine = len(tensors) == 1 and (
            fn in (Fn.ADD, Fn.SUB, Fn.MUL, Fn.NEG) or (fn is Fn.DIV and node.inputs[0] in tensors) or _converts(node)
        )
        if len(arguments) == 1 and all(self._constants.scalar(x) is not None for x in constants):
            if all(x in self._forms for x in tensors):
                self._classify_function(node, tensors[0], arguments.pop(), is_affine)
        elif is_affine:
            if tensors[0] in self._forms and all(self._constants.array(x) is not None for x in constants):
                self._after(node, tensors[0])
        elif len(tensors) == 2 and all(map(self._has_codes, tensors)):
            centres = fn is Fn.SUB and any(isinstance(x.op, Broadcast) for x in tensors)  # As a norm does.
            if fn in (Fn.ADD, Fn.SUB, Fn.MUL, Fn.MAX, Fn.MIN) and not centres:
                self._forms[node] = _Form.CLAMPED if fn in (Fn.MAX, Fn.MIN) else _Form.LINEAR
                self._needs[node] = tensors

    def _classify_function(self, node: Node, x: Node, argument: Node, is_affine: bool) -> None:
        """Classifies a step of a function of one tensor, `argument`."""
        fn = node.op.fn if isinstance(node.op, Elementwise) else None
        is_clamp = fn in (Fn.MAX, Fn.MIN) and any(y in self._constants for y in node.inputs)
        if (is_affine and self._forms[x] is _Form.LINEAR) or (is_clamp and self._forms[x] <= _Form.CLAMPED):
            self._forms[node], self._continues[node] = _Form.CLAMPED if is_clamp else _Form.LINEAR, x
        elif fn in (Fn.SQRT, Fn.RSQRT) or (self._has_attention and argument in self._from_matmuls):
            return  # The statistics of a norm, and the outliers of a transformer's MLP, need more than 8 bits.
        else:
            self._forms[node], self._needs[node] = _Form.TABLE, [argument]
        self._arguments[node] = argument

    def _demand(self, graph: Graph) -> None:
        """Works back from the layers, and marks each tensor whose codes something needs."""
        wanted = self.wanted

        def need(node: Node) -> Node:
            self.coded.add(source := source_of(node))
            wanted.add(source)
            return source

        for node in reversed(graph.nodes):
            if (layer := self.layers.get(node)) and not self.is_weight_only(layer):
                if self._reads_floats(layer):
                    self.smoothed.add(layer.operand)
                else:
                    need(layer.operand)
                if node not in wanted and not isinstance(layer.op, MatMul):
                    end = self._end_of_epilogue(node, graph)
                    need(end)
                    while end is not node:
                        wanted.add(end := self._continues[end])
                continue
            if node not in wanted and self._pools_codes(node, graph):
                need(node)
            if node in wanted and node in self._continues:
                wanted.add(self._continues[node])
            elif node in wanted and node in self._forms:
                sources = list(map(need, self._needs[node]))
                if self._forms[node] is _Form.MOVED:
                    for source in sources:
                        self._share(source, need(node))

    def _end_of_epilogue(self, node: Node, graph: Graph) -> Node:
        """A convolution's result is requantised even for floats to read, so that the layer is all in integers."""
        end = node
        while len(users := graph.users[node]) == 1 and users[0] in self._continues and node not in graph.outputs:
            (node,) = users
            end = node if self._forms[node] is _Form.CLAMPED else end
        return end

    def _pools_codes(self, node: Node, graph: Graph) -> bool:
        """Whether a node is an average pooling of a convolution's codes, or a global one that is an output.

        Any other sum may be the mean of a norm, which needs more than 8 bits.
        """
        if node not in self._forms or not self._is_sum(node) or node.inputs[0] in self._from_matmuls:
            return False
        end = node
        while len(users := graph.users[end]) == 1 and users[0] in self._continues:
            (end,) = users
        return isinstance(node.op, ReduceWindow) or end in graph.outputs

    def _share(self, a: Node, b: Node) -> None:
        if self.representative(a) is not self.representative(b):
            self._representatives[self.representative(a)] = self.representative(b)
