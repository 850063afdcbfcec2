"""Writing a deployment's settings back as YAML, for `export` and `tune`."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from ultra_infer.base.importing import Code
from ultra_infer.base.schema_paths import ChangePath, map_paths
from ultra_infer.deploy.step_schema import step_as_yaml
from ultra_infer.ir.shapes import ShapeRange
from ultra_infer.media.custom_steps import CustomStep
from ultra_infer.media.steps import Step


def write_yaml(path: Path, values: Mapping[str, Any]) -> None:
    """Write a deployment file, with short lists and mappings on one line each."""
    is_nested = any(isinstance(value, dict | list) for value in values.values())
    flow_style = None if is_nested else False  # With None, a flat mapping would come out as one line.
    text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True, default_flow_style=flow_style)
    path.write_text(text, "utf-8")


def shapes_as_yaml(shapes: Mapping[str, ShapeRange]) -> dict[str, dict[str, list[int]]]:
    """Return the value of the key `shapes`."""
    return {
        name: {"min": list(allowed.min), "opt": list(allowed.opt), "max": list(allowed.max)}
        for name, allowed in shapes.items()
    }


def steps_as_yaml(
    steps: Sequence[Step | CustomStep], name_code: Callable[[Code], str], name_path: ChangePath
) -> list[Any]:
    """Return the value of the key `preprocess`. The two functions say how the new file names code and paths."""
    listed: list[Any] = []
    for step in steps:
        if isinstance(step, CustomStep):
            listed.append(step_as_yaml(name_code(step.code), map_paths(step.schema, step.settings, name_path)))
        else:
            listed.append(step.model_dump(mode="json", exclude_unset=True))
    return listed
