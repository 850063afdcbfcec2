"""FastDeploy's tensor class."""

from typing import Any, Self

import numpy as np

from ultra_infer.base.errors import InputError
from ultra_infer.contract.buffer import Buffer, host_array
from ultra_infer.ir.tensor import Array


class FDTensor:
    """A named handle on a NumPy array, another library's device array, or a `Buffer`.

    It refers to `data` and does not copy it. A tensor whose `data` is None is empty.
    """

    def __init__(self, data: Any = None, name: str = "") -> None:
        self.data = data
        self.name = name

    def from_numpy(self: Any, array: Array | None = None, share_buffer: bool = True) -> "FDTensor":
        """Return a tensor that holds the array, or a copy of it if `share_buffer` is false.

        `tensor.from_numpy(array)` fills that tensor, and `FDTensor.from_numpy(array)` makes a new one.
        """
        if isinstance(self, FDTensor):
            tensor = self
        else:
            # The call was made on the class, so the array has arrived in the place of `self`.
            tensor = FDTensor()
            array = self
        tensor.data = np.asarray(array) if share_buffer else np.array(array)
        return tensor

    @classmethod
    def from_dlpack(cls, name: Any, tensor: Any = None) -> Self:
        """Wrap an object that has `__dlpack__`. Call it as `from_dlpack(name, tensor)` or `from_dlpack(tensor)`."""
        if tensor is None:
            return cls(name)
        return cls(tensor, name)

    def numpy(self) -> Array:
        """Return the values as a NumPy array. Host memory is shared, and a device buffer is copied."""
        data = data_of(self)
        if isinstance(data, Buffer):
            return host_array(data)
        if isinstance(data, np.ndarray):
            return data
        return np.from_dlpack(data)

    @property
    def shape(self) -> list[int]:
        """The shape of the data."""
        return list(data_of(self).shape)

    @property
    def dtype(self) -> Any:
        """The element type, as the library that owns the data spells it."""
        return data_of(self).dtype

    def to_dlpack(self) -> Any:
        """Return a DLPack capsule that shares the data."""
        return self.__dlpack__()

    def __dlpack__(self, **arguments: Any) -> Any:
        return data_of(self).__dlpack__(**arguments)

    def __dlpack_device__(self) -> Any:
        return data_of(self).__dlpack_device__()

    @property
    def __cuda_array_interface__(self) -> Any:
        # Callers test for this attribute with `hasattr`, so an empty tensor must raise AttributeError here.
        return self.data.__cuda_array_interface__


def data_of(tensor: FDTensor) -> Any:
    """Return the array or buffer that a tensor holds. Raise `InputError` if the tensor is empty."""
    if tensor.data is None:
        raise InputError("this FDTensor is empty. Fill it with from_numpy, or run zero_copy_infer first.")
    return tensor.data
