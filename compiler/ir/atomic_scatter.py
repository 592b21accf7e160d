"""The primitive of a scatter whose rows may take effect in any order."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.elementwise import REDUCTIONS, Fn
from tandem.compiler.ir.primitives import Known, Scatter, checked_indices


@dataclass(frozen=True)
class AtomicScatter(Scatter):
    """A scatter that adds integers, or keeps the greatest of 32-bit ones. Either gives one result in every order."""

    adds: bool = field(default=True, init=False, repr=False)
    fn: Fn = field(kw_only=True)

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        result = np.array(inputs[0])
        where: Any = (*[slice(None)] * self.axis, checked_indices(inputs[1], result.shape[self.axis]))
        REDUCTIONS[self.fn].at(result, where, inputs[2])
        return result
