"""Several graphs that work together, each under a role."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np

from ultra_infer.base.errors import ConfigError, InputError, ModelError, UltraInferError, choose, suggest
from ultra_infer.base.settings import SettingError, parse_settings
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.ir.tensor import Array
from ultra_infer.runtime.host_tensors import HostTensors
from ultra_infer.runtime.inputs import InputChecker
from ultra_infer.runtime.residency import RESIDENCIES, Prefetch, Residents
from ultra_infer.runtime.runtime import Runtime, Trial
from ultra_infer.runtime.signature import Expected, Signature, chained, check_digest, check_names, report_missing

Observer: TypeAlias = Callable[[str, Mapping[str, Any], Sequence[Array]], None]

_observers: ContextVar[tuple[tuple["GraphSet", Observer], ...]] = ContextVar("graph_observers", default=())


def parts_of(role: str, roles: Iterable[str]) -> list[str]:
    """The role itself, or else the graphs ROLE.ANYTHING that stand in for it, in order."""
    roles = list(roles)
    return [role] if role in roles else [name for name in roles if name.startswith(f"{role}.")]


class GraphSet:
    """The keyword arguments are a deployment file's keys; `expected` has, by role, `inputs`, `outputs` and `sha256`.

    `trials` has, by role, what `backend="fastest"` times. With `lazy`, even resident graphs wait for their first use.
    """

    def __init__(
        self,
        options: Mapping[str, RuntimeOption],
        residency: str = "resident",
        *,
        prefetch: Mapping[str, Any] | None = None,
        program_cache: bool | Sequence[str] = True,
        host_tensors: str | os.PathLike[str] | None = None,
        dumps: Sequence[str] = (),
        expected: Mapping[str, Mapping[str, Any]] | None = None,
        trials: "Mapping[str, Trial] | None" = None,
        lazy: bool = False,
    ) -> None:
        self._policy = choose("residency", residency, RESIDENCIES)
        if not options or not all(isinstance(option, RuntimeOption) for option in options.values()):
            raise ConfigError("a GraphSet needs at least one graph, as {role: RuntimeOption(model=...)}")
        self._options = _with_program_cache(options, program_cache)
        self._trials, self._dumps = dict(trials or {}), list(dumps)
        self._signatures: dict[str, Signature] = {}
        self._ran_on: dict[str, tuple[str, str]] = {}
        self._expected = {role: parse_settings(Expected, one, (role,)) for role, one in (expected or {}).items()}
        sizes = self._survey([] if host_tensors is None else [Path(host_tensors)])
        self.host_tensors: Mapping[str, Array] = {} if host_tensors is None else HostTensors(Path(host_tensors))
        rule = parse_settings(Prefetch, prefetch or {}, ("prefetch",))
        self._residents = Residents(self.take, sizes, self._policy, rule)
        with ExitStack() as stack:
            stack.callback(self.close)
            for role, wanted in self._expected.items():
                check_digest(role, self._options[self._parts(role)[0]], self.signature(role), wanted)
                check_names(role, self.signature(role), wanted)
            self._check_dumps()
            if not lazy:
                self.load()
            stack.pop_all()

    @property
    def roles(self) -> list[str]:
        return list(self._options)

    def load(self, trials: "Mapping[str, Trial] | None" = None, only: str | None = None) -> None:
        """Loads the graphs now, or `only` that role, if they are resident."""
        self._trials |= trials or {}
        for role in self._parts(only) if self._policy == "resident" else ():
            with self._residents.using(role):
                pass

    def signature(self, role: str | None = None) -> Signature:
        """`inputs`, `outputs` and `metadata`, without loading an ONNX graph. None is all graphs as a chain."""
        if role not in self._options:
            return chained({part: self.signature(part) for part in self._parts(role)})
        if role not in self._signatures and self._options[role].model_format == ".onnx":
            graph = replace(self._options[role]).graph()  # A copy, so that the parsed weights are not kept.
            self._signatures[role] = Signature(graph.inputs, graph.outputs, graph.metadata)
        elif role not in self._signatures:
            self._facts(role)
        return self._signatures[role]

    def run(self, role: str | None, inputs: Mapping[str, Any]) -> list[Array]:
        """The outputs, in the model's order. Parts run as a chain, and None runs all graphs as one.

        An input that is not given comes from the host tensors.
        """
        if self.host_tensors and isinstance(inputs, Mapping):
            names = (info.name for info in self.signature(role).inputs if info.name not in inputs)
            inputs = {**inputs, **{name: self.host_tensors[name] for name in names if name in self.host_tensors}}
        if role not in self._options:
            return self._run_chain(self._parts(role), self.signature(role), inputs)
        with self._residents.using(role) as runtime:
            outputs = runtime.infer(inputs)
            self._ran_on[role] = runtime.backend_name, runtime.precision
        for owner, observe in _observers.get():
            if owner is self:
                observe(role, inputs, outputs)
        return outputs

    @contextmanager
    def loop(self, *roles: str) -> Iterator[None]:
        """Under the residency `loop`, these graphs stay loaded from their first use to the end of the block."""
        with ExitStack() as stack:
            for part in [part for role in roles for part in self._parts(role)] if self._policy == "loop" else ():
                stack.enter_context(self._residents.holding(part))
            yield

    def take(self, role: str, trial: "Trial | None" = None) -> Runtime:
        """A runtime of its own for the caller to close: a graph that holds state cannot be released by policy."""
        try:
            runtime = Runtime(self._options[role], trial=trial or self._trials.get(role))
        except UltraInferError as error:
            if len(self._options) > 1:
                error.add_note(f"In the graph {role!r}.")
            raise
        self._signatures[role] = Signature(runtime.inputs, runtime.outputs, runtime.metadata)
        self._ran_on[role] = runtime.backend_name, runtime.precision
        return runtime

    @contextmanager
    def observing(self, observe: Observer) -> Iterator[None]:
        """`observe` gets the role, the inputs and the outputs of each run that this thread makes."""
        token = _observers.set((*_observers.get(), (self, observe)))
        try:
            yield
        finally:
            _observers.reset(token)

    @contextmanager
    def dumping(self) -> Iterator[dict[str, Array]]:
        """Yields a dict that gets what `dumps` names, as ROLE/TENSOR, and from the second run on as ROLE/TENSOR#RUN."""
        found: dict[str, Array] = {}

        def keep(role: str, inputs: Mapping[str, Any], outputs: Sequence[Array]) -> None:
            made = dict(zip((info.name for info in self.signature(role).outputs), outputs, strict=True))
            for name, value in {**inputs, **made}.items():
                if set(self._dumps) & _names_of(role, name, name in made):
                    keys = (f"{role}/{name}" + f"#{run}" * (run > 1) for run in itertools.count(1))
                    found[next(key for key in keys if key not in found)] = np.array(value)

        with self.observing(keep):
            yield found

    @property
    def backend_name(self) -> str:
        """The backends in use, joined by '+' if they differ."""
        return "+".join(dict.fromkeys(self._facts(role)[0] for role in self._options))

    @property
    def device(self) -> str:
        return "+".join(dict.fromkeys(option.device for option in self._options.values()))

    @property
    def precision(self) -> str:
        return "+".join(dict.fromkeys(self._facts(role)[1] for role in self._options))

    def close(self) -> None:
        self._residents.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _parts(self, role: str | None) -> list[str]:
        if parts := self.roles if role is None else parts_of(role, self._options):
            return parts
        raise InputError(f"there is no graph {role!r}. {suggest(role, self._options)}")

    def _facts(self, role: str) -> tuple[str, str]:
        if role not in self._ran_on:
            with self._residents.using(role):
                pass
        return self._ran_on[role]

    def _run_chain(self, parts: Sequence[str], whole: Signature, inputs: Mapping[str, Any]) -> list[Array]:
        values = InputChecker(whole.inputs, {})(inputs)
        last_use = {info.name: part for part in parts for info in self.signature(part).inputs}
        last_use |= {info.name: "" for info in whole.outputs}
        for part in parts:
            own = self.signature(part)
            outputs = self.run(part, {info.name: values[info.name] for info in own.inputs})
            values = {name: value for name, value in values.items() if last_use.get(name) != part}
            values.update(zip((info.name for info in own.outputs), outputs, strict=True))
        return [values[info.name] for info in whole.outputs]

    def _survey(self, others: list[Path]) -> dict[str, int]:
        """Each graph's bytes, once all files are known to be there. One graph alone is checked as it loads."""
        sizes, problems = dict.fromkeys(self._options, 0), []
        for role, option in self._options.items() if len(self._options) + len(others) > 1 else ():
            try:
                if isinstance(option.model, Path) and (option.model_format != ".onnx" or not option.model.exists()):
                    others.append(option.model)
                    files = {option.model, option.model.with_suffix(".bin")}
                    sizes[role] = sum(file.stat().st_size for file in files if file.is_file())
                else:
                    graph = replace(option).graph()
                    sizes[role] = graph.size
                    self._signatures[role] = Signature(graph.inputs, graph.outputs, graph.metadata)
            except ModelError as error:
                problems.append(str(error))
        report_missing(others, problems)
        return sizes

    def _check_dumps(self) -> None:
        known: set[str] = set()
        for role in self._options if self._dumps else ():
            own = self.signature(role)
            known.update(*(_names_of(role, info.name, True) for info in (*own.inputs, *own.outputs)))
        for index, name in enumerate(self._dumps):
            if name not in known:
                raise SettingError(("dumps", index), f"no graph, input or output is {name!r}. {suggest(name, known)}")


def _names_of(role: str, tensor: str, is_output: bool) -> set[str]:
    return {tensor, f"{role}/{tensor}", *((role, role.partition(".")[0]) if is_output else ())}


def _with_program_cache(options: Mapping[str, RuntimeOption], cached: bool | Sequence[str]) -> dict[str, RuntimeOption]:
    prefixes = [""] * cached if isinstance(cached, bool) else [cached] if isinstance(cached, str) else list(cached)
    for prefix in prefixes:
        if not any(role.startswith(prefix) for role in options):
            raise SettingError(("program_cache",), f"no role starts with {prefix!r}. {suggest(prefix, options)}")
    return {
        role: replace(option.snapshot(), program_cache=option.program_cache and role.startswith(tuple(prefixes)))
        for role, option in options.items()
    }
