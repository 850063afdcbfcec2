"""Several graphs that work together, each under a role."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Self

from ultra_infer.core.errors import ConfigError, InputError, UltraInferError, choose, suggest
from ultra_infer.core.option import RuntimeOption
from ultra_infer.core.tensor import Array
from ultra_infer.runtime.runtime import Runtime, Trial

RESIDENCIES = ("resident",)

_recorded: ContextVar[dict[str, Mapping[str, Any]] | None] = ContextVar("recorded_inputs", default=None)


class GraphSet:
    """`trials` has, by role, what `backend="fastest"` times."""

    def __init__(
        self,
        options: Mapping[str, RuntimeOption],
        residency: str = "resident",
        *,
        trials: "Mapping[str, Trial] | None" = None,
    ) -> None:
        choose("residency", residency, RESIDENCIES)
        if not options:
            raise ConfigError("a GraphSet needs at least one graph")
        self._runtimes: dict[str, Runtime] = {}
        with ExitStack() as stack:
            for role, option in options.items():
                try:
                    self._runtimes[role] = stack.enter_context(Runtime(option, trial=(trials or {}).get(role)))
                except UltraInferError as error:
                    if len(options) > 1:
                        error.add_note(f"In the graph {role!r}.")
                    raise
            self._stack = stack.pop_all()

    @property
    def roles(self) -> list[str]:
        return list(self._runtimes)

    def runtime(self, role: str) -> Runtime:
        if role not in self._runtimes:
            raise InputError(f"there is no graph {role!r}. {suggest(role, self._runtimes)}")
        return self._runtimes[role]

    def run(self, role: str, inputs: Mapping[str, Any]) -> list[Array]:
        """One graph's outputs, in the model's order."""
        if (given := _recorded.get()) is not None:
            given.setdefault(role, inputs)
        return self.runtime(role).infer(inputs)

    @contextmanager
    def recording(self) -> Iterator[dict[str, Mapping[str, Any]]]:
        """Yields a dict that gets, by role, the first inputs that this thread gives to each graph."""
        given: dict[str, Mapping[str, Any]] = {}
        token = _recorded.set(given)
        try:
            yield given
        finally:
            _recorded.reset(token)

    @property
    def backend_name(self) -> str:
        """The backends in use, joined by '+' if they differ."""
        return "+".join(dict.fromkeys(runtime.backend_name for runtime in self._runtimes.values()))

    @property
    def device(self) -> str:
        return "+".join(dict.fromkeys(runtime.device for runtime in self._runtimes.values()))

    @property
    def precision(self) -> str:
        return "+".join(dict.fromkeys(runtime.precision for runtime in self._runtimes.values()))

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
