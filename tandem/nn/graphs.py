"""Convolution over the edges of a graph."""

from tandem import functions as F
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symint import unwrap
from tandem.frontend.tensor import Tensor
from tandem.functions.creation import TensorLike
from tandem.nn import init
from tandem.nn.layers import Linear
from tandem.nn.module import Module

__all__ = ["GCNConv"]


class GCNConv(Module):
    """Kipf and Welling's layer, with the names and defaults of PyTorch Geometric."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        add_self_loops: bool | None = None,
        normalize: bool = True,
        bias: bool = True,
    ) -> None:
        self.add_self_loops, self.normalize = normalize if add_self_loops is None else add_self_loops, normalize
        self.bias = init.filled(0, out_channels) if bias else None
        self.lin = Linear(in_channels, out_channels, bias=False)
        init.xavier_uniform_(self.lin.weight)

    def forward(self, x: TensorLike, edge_index: TensorLike, edge_weight: TensorLike = None) -> Tensor:
        """`edge_index` has a row of sources and a row of targets. A node that has a self-loop gets no second one."""
        features, edges = self.lin(x), F.asarray(edge_index)
        fits = features.ndim == edges.ndim == 2 and edges.raw_shape[0] == 2
        require(fits, f"a graph is [nodes, features] and [2, edges], not {F.asarray(x).type} and {edges.type}")
        (sources, targets), nodes, dtype = F.unstack(edges), unwrap(features.shape)[0], features.dtype
        weights = F.full(sources.raw_shape, 1 if edge_weight is None else edge_weight, dtype)
        loops = F.full(nodes, self.add_self_loops, dtype)
        if self.add_self_loops:
            loops = F.updated(F.pad(loops, (0, 1)), F.where(sources == targets, sources, nodes), weights)[:-1]
            weights = F.where(sources == targets, 0, weights)
        scale = F.ones_like(loops)
        if self.normalize:
            degrees = F.updated(loops, targets, weights, add=True)
            scale = F.where(degrees == 0, 0, F.rsqrt(degrees))
        features = features * scale[:, None]
        y = F.updated(features * loops[:, None], targets, features[sources] * weights[:, None], add=True)
        return y * scale[:, None] if self.bias is None else y * scale[:, None] + self.bias
