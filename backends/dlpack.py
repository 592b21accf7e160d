"""Reads the address and the shape of another library's array through DLPack."""

import ctypes
from typing import Any


class _Description(ctypes.Structure):
    """The leading fields of DLPack's DLTensor."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_described = ctypes.PYFUNCTYPE(ctypes.POINTER(_Description), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Loan:
    """A pointer to the first byte of another library's dense array. It keeps the array's memory alive."""

    def __init__(self, array: Any, **options: Any) -> None:
        self.array, self._capsule = array, array.__dlpack__(**options)
        description = _described(self._capsule, b"dltensor").contents
        self._address = int(description.data + description.byte_offset)
        self.shape: tuple[int, ...] = tuple(description.shape[: description.ndim])

    def __int__(self) -> int:
        return self._address
