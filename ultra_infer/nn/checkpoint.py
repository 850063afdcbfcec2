"""What a family's `build` function is given: a checkpoint to read, and a place to write its graphs."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from ultra_infer.base.errors import UnsupportedError, suggest
from ultra_infer.graph import GraphBuilder
from ultra_infer.graph.rotating_builder import RotatingBuilder
from ultra_infer.nn.config import Config
from ultra_infer.nn.decoder import DECODER, DECODER_OPSET, LanguageModel
from ultra_infer.nn.name_scope import NameScope
from ultra_infer.nn.weights import Weights
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.huggingface import CONFIG_FILE, labels_of, parse_config

_Schema = TypeVar("_Schema", bound=Config)


class Checkpoint:
    """A Hugging Face checkpoint that is being converted to ONNX. The loader makes it, and a family only uses it.

    Every weight must be read or ignored by the end, or the checkpoint is refused.
    """

    def __init__(
        self,
        folder: ModelFolder,
        weights: Weights,
        output: Path,
        precision: str | None,
        language_models: Mapping[str, type[LanguageModel]],
        cpu_roles: Collection[str] = (),
    ) -> None:
        self.config: Mapping[str, Any] = folder.json(CONFIG_FILE)
        """The values in config.json, unchecked."""
        self._config_name = f"{CONFIG_FILE} of {folder.name}"
        self._weights = weights
        self._output = output
        self._precision = precision or "fp32"
        self._language_models = language_models
        self._cpu_roles = cpu_roles

    @property
    def labels(self) -> list[str]:
        """The names of a classifier's or a detector's classes."""
        return labels_of(self.config)

    def parse(self, schema: type[_Schema], values: Mapping[str, Any] | None = None) -> _Schema:
        """Check config.json, or the given part of it, against a schema. What does not fit is an UnsupportedError."""
        return parse_config(schema, self.config if values is None else values, self._config_name)

    def language_model(self, values: Mapping[str, Any]) -> LanguageModel:
        """Return the language model that a config describes, from the installed family of its `model_type`."""
        model_type = values.get("model_type")
        model_class = self._language_models.get(str(model_type).lower())
        if model_class is None:
            if "model_type" in values:
                problem = f"unknown choice {model_type!r}. {suggest(model_type, sorted(self._language_models))}"
            else:
                problem = "this key is required"
            raise UnsupportedError(f"{self._config_name} has a setting that is not implemented: model_type: {problem}")
        return model_class(self.parse(model_class.config_class, values))

    def unsupported(self, problem: str) -> UnsupportedError:
        """Return the error to raise for a checkpoint that the family cannot build."""
        return UnsupportedError(f"{self._config_name} cannot be built: {problem}")

    def ignore(self, *fragments: str) -> None:
        """Declare that the weights whose names contain one of these play no part in inference."""
        for fragment in fragments:
            self._weights.ignore(fragment)

    @contextmanager
    def graph(self, role: str = "model", opset: int = 17) -> Iterator[NameScope]:
        """Open the graph that has this role in the task, and yield its root scope. It is saved when the block ends."""
        path = self._output / f"{role}.onnx"
        is_for_a_cpu = role in self._cpu_roles
        if not is_for_a_cpu or (role == DECODER and self._precision == "int4"):  # Rotating does int4 no good.
            with GraphBuilder(path, opset) as graph:
                yield NameScope(graph, self._precision, self._weights, centres_int4=is_for_a_cpu)
            return
        with RotatingBuilder(path, max(opset, DECODER_OPSET)) as rotating_graph:
            yield NameScope(rotating_graph, "int8", self._weights)
            rotating_graph.finish()
