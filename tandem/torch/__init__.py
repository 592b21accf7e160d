"""PyTorch: the `torch.compile` backend, and the import of exported programs. Both need the `torch` extra."""

from tandem.torch.compiling import backend as backend
from tandem.torch.exported import import_archive as import_archive
from tandem.torch.exported import import_program as import_program
