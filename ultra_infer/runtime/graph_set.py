"""`GraphSet`, which runs several graphs that work together, each under a role such as 'encoder' or 'decoder'."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeAlias

from ultra_infer.base.errors import ConfigError, InputError, ModelError, UltraInferError, choose, suggest
from ultra_infer.base.settings import SettingError, parse_settings
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.model_file import files_of
from ultra_infer.ir.shapes import ShapeRange
from ultra_infer.ir.tensor import Array
from ultra_infer.runtime.chain import chain_signature, run_chain
from ultra_infer.runtime.dumps import check_dumps, dump_run
from ultra_infer.runtime.host_tensors import HostTensors
from ultra_infer.runtime.residency import RESIDENCIES, Prefetch, RuntimePool
from ultra_infer.runtime.runtime import Runtime, Trial
from ultra_infer.runtime.signature import Expected, Signature, check_digest, check_names, report_missing
from ultra_infer.runtime.verifying.verdict import Verification, gravest

Observer: TypeAlias = Callable[[str, Mapping[str, Any], Sequence[Array]], None]
"""A function that is called with the role, the inputs and the outputs of a run."""

_observers: ContextVar[tuple[tuple["GraphSet", Observer], ...]] = ContextVar("graph_observers", default=())
"""The observers of the present thread, each with the set that it watches."""


def parts_of(role: str, roles: Iterable[str]) -> list[str]:
    """Return the graphs among `roles` that serve a role: the one of that name, or else its parts ROLE.*, in order."""
    roles = list(roles)
    if role in roles:
        return [role]
    return [name for name in roles if name.startswith(f"{role}.")]


@dataclass(frozen=True)
class _BackendInUse:
    """The backend and the precision that a graph was last loaded or run with, and the verdict on them."""

    name: str
    precision: str
    verification: Verification | None


class GraphSet:
    """Runs several graphs by role, each with an option and a backend of its own.

    Graphs named ROLE.0, ROLE.1 and so on are the parts of ROLE, and run as a chain in its place.

    `residency`, `prefetch`, `program_cache`, `host_tensors` and `dumps` are the deployment file's keys of those names,
    which docs/deployment.md describes. `expected` has, by role, the `inputs`, `outputs` and `sha256` that a graph must
    have. `trials` has, by role, the work that is verified at load and that `backend="fastest"` times. With `lazy`,
    even resident graphs are not loaded before their first use.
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
        self._residency = choose("residency", residency, RESIDENCIES)
        if not options or not all(isinstance(option, RuntimeOption) for option in options.values()):
            raise ConfigError("a GraphSet needs at least one graph, as {role: RuntimeOption(model=...)}")
        self._options = _snapshot_options(options, program_cache)
        self._trials = dict(trials or {})
        self._dumps = list(dumps)
        self._kept: list[object] = []
        self._signatures: dict[str, Signature] = {}
        self._backends: dict[str, _BackendInUse] = {}
        expectations = {role: parse_settings(Expected, keys, (role,)) for role, keys in (expected or {}).items()}

        host_tensor_file = None if host_tensors is None else Path(host_tensors)
        sizes = self._check_files_and_measure(host_tensor_file)
        self.host_tensors: Mapping[str, Array] = {} if host_tensor_file is None else HostTensors(host_tensor_file)

        prefetch_settings = parse_settings(Prefetch, prefetch or {}, ("prefetch",))
        self._pool = RuntimePool(self.take, sizes, self._residency, prefetch_settings)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._check_expectations(expectations)
            if self._dumps:
                check_dumps(self._dumps, self._signatures_of(self.roles))
            if not lazy:
                self.load()
            on_failure.pop_all()

    @property
    def roles(self) -> list[str]:
        """The names of the graphs, in the order in which they were given."""
        return list(self._options)

    @property
    def backend_name(self) -> str:
        """The backends in use, joined by '+' if they differ. A graph that was never loaded is loaded to find out."""
        return _join_distinct(self._backend_of(role).name for role in self._options)

    @property
    def device(self) -> str:
        """The devices in use, joined by '+' if they differ."""
        return _join_distinct(option.device for option in self._options.values())

    @property
    def precision(self) -> str:
        """The precisions in use, joined by '+' if they differ. A graph that was never loaded is loaded to find out."""
        return _join_distinct(self._backend_of(role).precision for role in self._options)

    @property
    def verification(self) -> Verification | None:
        """Of the verdicts on the graphs so far, the one that needs the most attention. This loads nothing."""
        return gravest(backend.verification for backend in list(self._backends.values()))

    def load(self, trials: "Mapping[str, Trial] | None" = None, only: str | None = None) -> None:
        """Add `trials`, and load all graphs now, or `only` that role. Only the residency `resident` loads ahead."""
        self._trials |= trials or {}
        if self._residency == "resident":
            for role in self._parts(only):
                self._load_once(role)

    def expect_shapes(self, role: str | None, shapes: Mapping[str, ShapeRange]) -> None:
        """Say within which ranges a role's inputs will stay, for engines that compile for ranges. Do so before `load`.

        The user's own `shapes` win over these, and other engines never see them.
        """
        for part in self._parts(role):
            option = self._options[part]
            self._options[part] = replace(option, task_shapes={**option.task_shapes, **shapes})

    def signature(self, role: str | None = None) -> Signature:
        """Return the `inputs`, `outputs` and `metadata` of a role, or with None those of all graphs as one chain.

        An ONNX graph is only read for this. A model in any other format has to be loaded.
        """
        if role not in self._options:
            return chain_signature(self._signatures_of(self._parts(role)))
        if role not in self._signatures:
            if self._options[role].model_format == ".onnx":
                self._read_graph(role)
            else:
                self._load_once(role)
        return self._signatures[role]

    def run(self, role: str | None, inputs: Mapping[str, Any]) -> list[Array]:
        """Run a role, and return its outputs in the model's order. With None, all graphs run as one chain.

        An input that is not given comes from the host tensors.
        """
        if self.host_tensors and isinstance(inputs, Mapping):
            inputs = self._with_host_tensors(role, inputs)
        if role not in self._options:
            parts = self._parts(role)
            return run_chain(self._signatures_of(parts), self.run, inputs, self._runtimes_on_devices(parts))

        with self._pool.use(role) as runtime:
            try:
                outputs = runtime.infer(inputs)
            finally:
                self._note_backend(role, runtime)  # A run may change the backend and the verdict, even if it fails.
        for graph_set, observe in _observers.get():
            if graph_set is self:
                observe(role, inputs, outputs)
        return outputs

    @contextmanager
    def loop(self, *roles: str) -> Iterator[None]:
        """Under the residency `loop`, keep these graphs loaded from their first use to the end of the block."""
        with ExitStack() as held:
            if self._residency == "loop":
                for role in roles:
                    for part in self._parts(role):
                        held.enter_context(self._pool.hold(part))
            yield

    def take(self, role: str, trial: "Trial | None" = None) -> Runtime:
        """Return a new runtime for a graph, which the caller owns and must close.

        This is for a graph that holds state, such as a KV cache, and so must not be released by the residency.
        """
        try:
            runtime = Runtime(self._options[role], trial=trial or self._trials.get(role))
        except UltraInferError as error:
            if len(self._options) > 1:
                error.add_note(f"In the graph {role!r}.")
            raise
        self._signatures[role] = Signature(runtime.inputs, runtime.outputs, runtime.metadata)
        self._note_backend(role, runtime)
        return runtime

    @contextmanager
    def observing(self, observe: Observer) -> Iterator[None]:
        """Inside the block, call `observe` with the role, the inputs and the outputs of each run on this thread."""
        token = _observers.set((*_observers.get(), (self, observe)))
        try:
            yield
        finally:
            _observers.reset(token)

    @contextmanager
    def dumping(self) -> Iterator[dict[str, Array]]:
        """Yield a dict that collects the tensors that `dumps` names, from this thread's runs inside the block.

        A tensor's key is ROLE/TENSOR, and from its second run on ROLE/TENSOR#RUN.
        """
        dumped: dict[str, Array] = {}

        def observe(role: str, inputs: Mapping[str, Any], outputs: Sequence[Array]) -> None:
            output_names = [info.name for info in self.signature(role).outputs]
            dump_run(dumped, self._dumps, role, inputs, dict(zip(output_names, outputs, strict=True)))

        with self.observing(observe):
            yield dumped

    def keep_until_closed(self, resource: object) -> None:
        """Hold a reference to something that the graphs' files depend on, such as their pins in the cache."""
        self._kept.append(resource)

    def close(self) -> None:
        """Release every graph, except the runtimes that `take` has handed out."""
        self._pool.close()
        self._kept.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _parts(self, role: str | None) -> list[str]:
        """Return the graphs that serve a role, or all graphs for None. Raise InputError if there are none."""
        if role is None:
            return self.roles
        parts = parts_of(role, self._options)
        if not parts:
            raise InputError(f"there is no graph {role!r}. {suggest(role, self._options)}")
        return parts

    def _runtimes_on_devices(self, roles: Iterable[str]) -> dict[str, Runtime]:
        """Return the runtimes between which a chain may leave its tensors in device memory.

        Such a tensor lives only as long as its runtime, and an observer or a judge would need it on the host.
        """
        is_observed = any(graph_set is self for graph_set, _ in _observers.get())
        if self._residency != "resident" or is_observed:
            return {}
        runtimes = {}
        for role in roles:
            if self._options[role].device_kind != "cpu":
                with self._pool.use(role) as runtime:
                    if runtime.is_settled:
                        runtimes[role] = runtime
        return runtimes

    def _signatures_of(self, roles: Iterable[str]) -> dict[str, Signature]:
        return {role: self.signature(role) for role in roles}

    def _read_graph(self, role: str) -> Graph:
        """Parse and return a role's ONNX graph, and remember its signature."""
        # An option keeps the graph that it has parsed, weights and all, so a copy of it does the parsing.
        graph = replace(self._options[role]).graph()
        self._signatures[role] = Signature(graph.inputs, graph.outputs, graph.metadata)
        return graph

    def _load_once(self, role: str) -> None:
        """Load a graph, which makes its signature and backend known. The residency decides whether it then stays."""
        with self._pool.use(role):
            pass

    def _backend_of(self, role: str) -> _BackendInUse:
        if role not in self._backends:
            self._load_once(role)
        return self._backends[role]

    def _note_backend(self, role: str, runtime: Runtime) -> None:
        self._backends[role] = _BackendInUse(runtime.backend_name, runtime.precision, runtime.verification)

    def _with_host_tensors(self, role: str | None, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the inputs, with a host tensor for each that the role takes and the caller left out."""
        completed = dict(inputs)
        for info in self.signature(role).inputs:
            if info.name not in inputs and info.name in self.host_tensors:
                completed[info.name] = self.host_tensors[info.name]
        return completed

    def _check_files_and_measure(self, host_tensor_file: Path | None) -> dict[str, int]:
        """Raise one error for all files that are missing or unusable. Return each graph's size in bytes, by role."""
        sizes = dict.fromkeys(self._options, 0)
        if len(self._options) == 1 and host_tensor_file is None:
            return sizes  # A single file is checked as it loads, and nothing is prefetched after it.

        must_exist = [] if host_tensor_file is None else [host_tensor_file]
        problems = []
        for role, option in self._options.items():
            model = option.model
            try:
                if isinstance(model, Path) and (option.model_format != ".onnx" or not model.exists()):
                    must_exist.append(model)
                    sizes[role] = sum(file.stat().st_size for file in files_of(model))
                else:
                    sizes[role] = self._read_graph(role).size
            except ModelError as error:
                problems.append(str(error))
        report_missing(must_exist, problems)
        return sizes

    def _check_expectations(self, expectations: Mapping[str, Expected]) -> None:
        for role, expected in expectations.items():
            first_part = self._parts(role)[0]
            signature = self.signature(role)
            check_digest(role, self._options[first_part], signature, expected)
            check_names(role, signature, expected)


def _snapshot_options(
    options: Mapping[str, RuntimeOption], program_cache: bool | Sequence[str]
) -> dict[str, RuntimeOption]:
    """Return a snapshot of each option, with its program cache off unless the setting `program_cache` covers it."""
    prefixes = _cached_role_prefixes(program_cache)
    for prefix in prefixes:
        if not any(role.startswith(prefix) for role in options):
            raise SettingError(("program_cache",), f"no role starts with {prefix!r}. {suggest(prefix, options)}")

    snapshots = {}
    for role, option in options.items():
        is_cached = option.program_cache and role.startswith(prefixes)
        snapshots[role] = replace(option.snapshot(), program_cache=is_cached)
    return snapshots


def _cached_role_prefixes(program_cache: bool | Sequence[str]) -> tuple[str, ...]:
    """Return the setting `program_cache` as the prefixes of the roles whose compiled programs are cached."""
    if program_cache is True:
        return ("",)  # Every role starts with this.
    if program_cache is False:
        return ()
    if isinstance(program_cache, str):
        return (program_cache,)
    return tuple(program_cache)


def _join_distinct(names: Iterable[str]) -> str:
    return "+".join(dict.fromkeys(names))
