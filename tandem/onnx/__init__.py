"""ONNX import."""

from tandem.onnx.importer import import_model as import_model
from tandem.onnx.importer import read_model as read_model
