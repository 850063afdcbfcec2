"""A graph's signature, which is what it takes and gives, and the checks of a graph against what a deployment states."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import ModelError
from ultra_infer.base.settings import StrictModel
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.tensor import TensorInfo

WEIGHT_DIGESTS = "ultra_infer.weights_sha256"
"""The key, in an exported graph's metadata, of each weight file's digest. So the graph's own digest covers them too."""


@dataclass(frozen=True)
class Signature:
    """The inputs, the outputs and the metadata of a graph, or of a chain of graphs."""

    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    metadata: Mapping[str, str]


class Expected(StrictModel):
    """What a deployment states about one of its graphs. What it leaves out is not checked."""

    inputs: list[str] | None = None
    """The names that the graph's inputs must have."""
    outputs: list[str] | None = None
    """The names that the graph's outputs must have."""
    sha256: Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")] | None = None
    """What the model file's digest must be."""


def check_names(role: str, signature: Signature, expected: Expected) -> None:
    """Raise ModelError unless the graph's inputs and outputs have the expected names, in any order."""
    _check_side(role, "inputs", signature.inputs, expected.inputs)
    _check_side(role, "outputs", signature.outputs, expected.outputs)


def _check_side(role: str, side: str, infos: Sequence[TensorInfo], expected_names: list[str] | None) -> None:
    names = [info.name for info in infos]
    if expected_names is not None and sorted(expected_names) != sorted(names):
        raise ModelError(f"the graph {role!r} should have the {side} {expected_names}, and has {names}")


def check_digest(role: str, option: RuntimeOption, signature: Signature, expected: Expected) -> None:
    """Raise ModelError unless the model file has the expected digest, and its weight files those that it lists."""
    if expected.sha256 is None:
        return
    path = option.model.path if isinstance(option.model, Graph) else option.model
    if not isinstance(path, Path):
        raise ModelError(f"sha256 identifies a file, and the graph {role!r} is not one")

    cache = Cache()
    digest = cache.digest(path)
    if digest != expected.sha256.lower():
        raise ModelError(f"the graph {role!r} should have the sha256 {expected.sha256}, and {path} has {digest}")

    weight_digests = json.loads(signature.metadata.get(WEIGHT_DIGESTS, "{}"))
    for file_name, exported_digest in weight_digests.items():
        weight_file = path.with_name(file_name)
        if weight_file.exists() and cache.digest(weight_file) != exported_digest:
            raise ModelError(f"{weight_file} is not the file that the graph {role!r} was exported with")


def report_missing(paths: Iterable[Path], others: Sequence[str] = ()) -> None:
    """Raise one ModelError for all the paths that do not exist, and for the messages in `others`, if there are any."""
    problems = [f"{path} does not exist" for path in dict.fromkeys(paths) if not path.exists()]
    problems += others
    if len(problems) > 1:
        raise ModelError("\n  ".join([f"{len(problems)} files are missing or cannot be used:", *problems]))
    if problems:
        raise ModelError(problems[0])
