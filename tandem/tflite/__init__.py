"""TFLite import."""

from tandem.tflite.importer import import_model as import_model
from tandem.tflite.reading import read_model as read_model
