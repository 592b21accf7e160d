"""Another library's memory, as DLPack describes it."""

import ctypes
from typing import Any


class _Description(ctypes.Structure):
    """The head of a DLTensor."""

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
    """Stands for the first byte of a dense array, whose memory lasts while this does."""

    def __init__(self, array: Any, **options: Any) -> None:
        self.array, self._capsule = array, array.__dlpack__(**options)
        description = _described(self._capsule, b"dltensor").contents
        self._address = int(description.data + description.byte_offset)
        self.shape: tuple[int, ...] = tuple(description.shape[: description.ndim])

    def __int__(self) -> int:
        return self._address
