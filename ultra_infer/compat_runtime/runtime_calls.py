"""FastDeploy's methods of `Runtime`, such as `get_input_info` and `zero_copy_infer`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ultra_infer.base.errors import InputError, suggest
from ultra_infer.compat_runtime.fd_tensor import FDTensor, data_of
from ultra_infer.contract.buffer import Buffer
from ultra_infer.ir.tensor import TensorInfo


class RuntimeCalls(ABC):
    """A base class of `Runtime`, which builds FastDeploy's calls on the four abstract members below.

    Tensors stay bound from one call to the next, so they belong to one thread. Give each thread a `clone()`.
    """

    def __init__(self) -> None:
        self._bound_inputs: dict[str, FDTensor] = {}
        self._bound_outputs: dict[str, FDTensor] = {}
        self._last_outputs: dict[str, FDTensor] = {}

    @property
    @abstractmethod
    def inputs(self) -> list[TensorInfo]:
        """The model's inputs, in order."""

    @property
    @abstractmethod
    def outputs(self) -> list[TensorInfo]:
        """The model's outputs, in order."""

    @abstractmethod
    def allocate(self, info: TensorInfo) -> Buffer:
        """Return memory for a tensor on the runtime's device."""

    @abstractmethod
    def infer_into(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        """Run the model without copies, and fill `outputs`."""

    def num_inputs(self) -> int:
        """Return how many inputs the model has."""
        return len(self.inputs)

    def num_outputs(self) -> int:
        """Return how many outputs the model has."""
        return len(self.outputs)

    def get_input_info(self, index: int) -> TensorInfo:
        """Return the name, shape and type of the input at this position."""
        return _info_at(self.inputs, index, "input")

    def get_output_info(self, index: int) -> TensorInfo:
        """Return the name, shape and type of the output at this position."""
        return _info_at(self.outputs, index, "output")

    def bind_input_tensor(self, name: str, tensor: Any) -> None:
        """Have `zero_copy_infer` read an input from this tensor, array or buffer."""
        _check_name(self.inputs, name, "input")
        self._bound_inputs[name] = _as_fd_tensor(tensor)

    def bind_output_tensor(self, name: str, tensor: Any) -> None:
        """Have `zero_copy_infer` write an output into this tensor, array or buffer."""
        _check_name(self.outputs, name, "output")
        self._bound_outputs[name] = _as_fd_tensor(tensor)

    def zero_copy_infer(self) -> None:
        """Run the model on the bound inputs. An output that is not bound stays on the device until it is read."""
        output_tensors = {info.name: self._tensor_for_output(info) for info in self.outputs}
        inputs = {name: data_of(tensor) for name, tensor in self._bound_inputs.items()}
        outputs = {name: tensor.data for name, tensor in output_tensors.items()}
        self.infer_into(inputs, outputs)
        self._last_outputs = output_tensors

    def get_output_tensor(self, name: str) -> FDTensor:
        """Return an output of the last `zero_copy_infer`."""
        _check_name(self.outputs, name, "output")
        if name not in self._last_outputs:
            raise InputError(f"the output {name!r} has no value yet. Call zero_copy_infer first.")
        return self._last_outputs[name]

    def _tensor_for_output(self, info: TensorInfo) -> FDTensor:
        """Return the tensor that is bound to an output, or else a new one. An empty tensor is given memory."""
        tensor = self._bound_outputs.get(info.name) or FDTensor()
        tensor.name = info.name
        if tensor.data is None:
            tensor.data = self.allocate(info)
        return tensor


def _as_fd_tensor(value: Any) -> FDTensor:
    return value if isinstance(value, FDTensor) else FDTensor(value)


def _info_at(infos: Sequence[TensorInfo], index: int, side: Literal["input", "output"]) -> TensorInfo:
    if not 0 <= index < len(infos):
        raise InputError(f"there is no {side} {index}: the model has {len(infos)}")
    return infos[index]


def _check_name(infos: Sequence[TensorInfo], name: str, side: Literal["input", "output"]) -> None:
    names = [info.name for info in infos]
    if name not in names:
        raise InputError(f"the model has no {side} {name!r}. {suggest(name, names)}")
