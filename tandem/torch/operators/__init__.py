"""ATen's operators, each a function of tensors."""

from tandem.torch.operators import attention, indexing, matmul, networks, pointwise, reductions, resize, shapes  # noqa: F401  Each fills the table.
from tandem.torch.table import decompositions as decompositions
from tandem.torch.table import find as find
