"""What the importers share: the operators that the tensor functions lack, those that users add, and the limits."""

from tandem.importers.registry import register_operator as register_operator
