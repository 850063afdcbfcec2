"""One point of the search, and the deployment file that it makes of the user's."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from ultra_infer.base.errors import ConfigError
from ultra_infer.deploy.description import Description
from ultra_infer.deploy.schema import VERSION
from ultra_infer.deploy.sources import local_path

_SEARCHED = ("backend", "precision", "threads")


@dataclass(frozen=True)
class Engine:
    """How one graph runs."""

    backend: str
    precision: str | None = None
    threads: int | None = None
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    calibrated: Path | None = None
    """An int8 graph in place of the model's own."""
    spared: float = 0.0
    """The share of its first layers that stay in floats."""

    def __str__(self) -> str:
        precision = self.precision or "as stored"
        words = [self.backend, f"int8+{precision}" if self.calibrated and precision != "int8" else precision]
        words += [f"from {self.spared:.0%} on"] if self.spared else []
        words += [f"{self.threads} thread" + "s" * (self.threads > 1)] if self.threads else []
        return " ".join(words + ["static"] * bool(self.shapes))


@dataclass(frozen=True)
class Choice:
    engines: Mapping[str, Engine]
    """By role."""
    batch_size: int | None = None
    options: Mapping[str, bool] = field(default_factory=dict)

    def with_engine(self, role: str, **changes: Any) -> Self:
        return replace(self, engines={**self.engines, role: replace(self.engines[role], **changes)})

    @property
    def rounds(self) -> bool:
        """Whether it gives up accuracy on purpose."""
        narrow = any(engine.precision not in (None, "fp32") for engine in self.engines.values())
        return narrow or self.options.get("reduce_jpeg", False)

    def __str__(self) -> str:
        parts = [f"{role}: " * (len(self.engines) > 1) + str(engine) for role, engine in self.engines.items()]
        parts += [f"batch {self.batch_size}"] if self.batch_size else []
        return ", ".join([*parts, *(name for name, on in self.options.items() if on)])


class Template:
    """The user's deployment, with its paths made absolute, and without what is searched."""

    def __init__(self, description: Description) -> None:
        settings = description.settings
        values = settings.model_dump(mode="json", exclude_unset=True, exclude={"hpi_config", "shapes", "graphs"})
        graphs = {
            role: own.model_dump(mode="json", exclude_unset=True, exclude={"shapes"})
            for role, own in settings.graphs.items()
        }
        for own, target in ((settings, values), *zip(settings.graphs.values(), graphs.values(), strict=True)):
            for searched in _SEARCHED:
                target.pop(searched, None)
            if own.shapes:
                target["shapes"] = {name: {k: list(v) for k, v in vars(s).items()} for name, s in own.shapes.items()}
        self._values: dict[str, Any] = {"version": VERSION, **values, "graphs": graphs}
        self._local: set[tuple[str, ...]] = set()
        for key, holder in _paths_in(self._values):
            base, text = description.base(*key), holder[key[-1]]
            if path := local_path(text, base) if key[-1] == "model" else base / Path(text).expanduser():
                holder[key[-1]] = str(path)
                self._local.add(key)
        if description.home and not settings.model:  # The tokenizer and the configs lie there.
            self._values["model"] = str(description.home.absolute())
            self._local.add(("model",))

    def values(self, choice: Choice, spell: Callable[[Path], str] = str) -> dict[str, Any]:
        """`spell` gives what to write for a file."""
        values = copy.deepcopy(self._values)
        for key, holder in _paths_in(values):
            if key in self._local:
                holder[key[-1]] = spell(Path(holder[key[-1]]))
        graphs = values.pop("graphs")
        for role, engine in choice.engines.items():
            own = graphs.setdefault(role, {})
            if engine.calibrated:
                graphs[role] = own = {key: value for key, value in own.items() if key not in ("sha256", "revision")}
                own["model"] = spell(engine.calibrated)
            chosen = {key: getattr(engine, key) for key in _SEARCHED}
            chosen["shapes"] = {name: list(shape) for name, shape in engine.shapes.items()}
            # At the top, a flag such as --backend can still override it.
            (own if len(choice.engines) > 1 else values).update({key: one for key, one in chosen.items() if one})
        found = {"batch_size": choice.batch_size, "options": values.get("options", {}) | dict(choice.options)}
        found["graphs"] = {role: own for role, own in graphs.items() if own}
        return values | {key: value for key, value in found.items() if value}

    def check_output(self, output: Path, description: Description) -> None:
        if output.suffix.lower() not in (".yaml", ".yml") or output.is_dir():
            raise ConfigError(f"--output is a deployment file, such as tuned.yaml; got {output}")
        if description.document and output.resolve() == (description.directory / description.document.path).resolve():
            raise ConfigError(
                f"--output would overwrite {output}, which the reference comes from. Choose another name."
            )


def relative_to(folder: Path) -> Callable[[Path], str]:
    def spell(path: Path) -> str:
        try:
            text = Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve())).as_posix()
        except ValueError:  # On another drive.
            return str(path)
        return str(path) if text.startswith("../../../") else f"./{text}" if text.startswith("~") else text

    return spell


def _paths_in(values: dict[str, Any]) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """Each key that may name a file, with the mapping that holds it."""
    places: list[tuple[tuple[str, ...], dict[str, Any]]] = [((key,), values) for key in ("model", "labels")]
    places += [(("host_tensors",), values), (("options", "font"), values.get("options", {}))]
    places += [(("graphs", role, "model"), own) for role, own in values["graphs"].items()]
    return ((key, holder) for key, holder in places if isinstance(holder.get(key[-1]), str))
