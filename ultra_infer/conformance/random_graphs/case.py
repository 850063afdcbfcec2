"""This module defines one case of the random suite, and writes it to a folder."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from ultra_infer.ir.tensor import Array

Feed = dict[str, Array]
"""The inputs of one call, by name."""


@dataclass(frozen=True)
class GraphCase:
    """A model, and the inputs of the calls that are made on it after one load."""

    model: bytes
    feeds: Sequence[Feed]

    def parse(self) -> onnx.ModelProto:
        """Return a new copy of the model."""
        return onnx.load_model_from_string(self.model)

    def operators(self) -> list[str]:
        """Return the operators of the main graph's nodes, in order and without the constants."""
        return [node.op_type for node in self.parse().graph.node if node.op_type != "Constant"]

    def save(self, folder: Path, expected: Sequence[Sequence[Array]]) -> None:
        """Write the case in the layout of ONNX's own test data, and the model as text beside it.

        `expected` has the outputs of each call. It is empty if they are not known.
        """
        model = self.parse()
        folder.mkdir(parents=True, exist_ok=True)
        for earlier_tensor in list(folder.glob("test_data_set_*/*put_*.pb")):
            earlier_tensor.unlink()  # An earlier run may have saved this case with more calls or tensors.
        (folder / "model.onnx").write_bytes(self.model)
        (folder / "model.txt").write_text(onnx.printer.to_text(model) + "\n", "utf-8")
        for call, feed in enumerate(self.feeds):
            call_folder = folder / f"test_data_set_{call}"
            call_folder.mkdir(exist_ok=True)
            _save_tensors(call_folder, "input", model.graph.input, [feed[info.name] for info in model.graph.input])
            if expected:
                _save_tensors(call_folder, "output", model.graph.output, expected[call])


def _save_tensors(folder: Path, stem: str, infos: Sequence[onnx.ValueInfoProto], arrays: Sequence[Array]) -> None:
    for position, (info, array) in enumerate(zip(infos, arrays, strict=True)):
        onnx.save_tensor(onnx.numpy_helper.from_array(array, info.name), folder / f"{stem}_{position}.pb")


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the name of each tensor that the node reads, or that a node of its subgraphs does."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner_node in attribute.g.node:
            yield from names_read(inner_node)


def declare(name: str, dtype: object, dimensions: Sequence[int | str | None]) -> onnx.ValueInfoProto:
    """Return the declaration of a graph's input or output."""
    element_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(str(dtype)))
    return onnx.helper.make_tensor_value_info(name, element_type, dimensions)
