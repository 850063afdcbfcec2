"""What a graph takes and gives, alone or in a chain, and what a deployment expects of it."""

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
from ultra_infer.graph.splitting import MODEL_OUTPUTS_KEY
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.tensor import TensorInfo

WEIGHT_DIGESTS = "ultra_infer.weights_sha256"
"""In an exported graph's metadata, so that the graph's own digest covers its weights."""


class Expected(StrictModel):
    inputs: list[str] | None = None
    """The names that the graph's inputs must have."""
    outputs: list[str] | None = None
    """The names that the graph's outputs must have."""
    sha256: Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")] | None = None
    """What the model file's digest must be."""


@dataclass(frozen=True)
class Signature:
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    metadata: Mapping[str, str]


def chained(parts: Mapping[str, Signature]) -> Signature:
    """It takes what no earlier part makes. It gives what no later part reads, or what the last part lists."""
    inputs: dict[str, TensorInfo] = {}
    made: dict[str, TensorInfo] = {}
    unread: dict[str, TensorInfo] = {}
    metadata: dict[str, str] = {}
    for role, part in parts.items():
        for info in part.inputs:
            if (source := made.get(info.name)) is None:
                inputs.setdefault(info.name, info)
            elif source.is_static and not info.accepts(source.shape or ()):
                raise ModelError(f"the graph {role!r} takes {info}, and an earlier one gives {source}")
            unread.pop(info.name, None)
        for info in part.outputs:
            made[info.name] = unread[info.name] = info
        metadata = {key: value for key, value in metadata.items() if key != MODEL_OUTPUTS_KEY} | dict(part.metadata)
    listed = json.loads(metadata.get(MODEL_OUTPUTS_KEY, "[]"))
    outputs = [made[name] for name in listed] if listed and made.keys() >= set(listed) else list(unread.values())
    return Signature(list(inputs.values()), outputs, metadata)


def check_names(role: str, signature: Signature, expected: Expected) -> None:
    for side, wanted in (("inputs", expected.inputs), ("outputs", expected.outputs)):
        names = [info.name for info in getattr(signature, side)]
        if wanted is not None and sorted(wanted) != sorted(names):
            raise ModelError(f"the graph {role!r} should have the {side} {wanted}, and has {names}")


def check_digest(role: str, option: RuntimeOption, signature: Signature, expected: Expected) -> None:
    path = option.model.path if isinstance(option.model, Graph) else option.model
    if expected.sha256 is None:
        return
    if not isinstance(path, Path):
        raise ModelError(f"sha256 identifies a file, and the graph {role!r} is not one")
    if (found := Cache().digest(path)) != expected.sha256.lower():
        raise ModelError(f"the graph {role!r} should have the sha256 {expected.sha256}, and {path} has {found}")
    for name, stated in json.loads(signature.metadata.get(WEIGHT_DIGESTS, "{}")).items():
        if (weights := path.with_name(name)).exists() and Cache().digest(weights) != stated:
            raise ModelError(f"{weights} is not the file that the graph {role!r} was exported with")


def report_missing(paths: Iterable[Path], others: Sequence[str] = ()) -> None:
    """One error for all the files that are missing or unusable."""
    problems = [*(f"{path} does not exist" for path in dict.fromkeys(paths) if not path.exists()), *others]
    if len(problems) > 1:
        raise ModelError("\n  ".join([f"{len(problems)} files are missing or cannot be used:", *problems]))
    if problems:
        raise ModelError(problems[0])
