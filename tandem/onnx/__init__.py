"""ONNX import."""

from tandem.onnx.backend import Backend as Backend
from tandem.onnx.importer import import_model as import_model
from tandem.onnx.reading import read_model as read_model
