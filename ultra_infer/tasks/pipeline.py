"""`Pipeline`: a task whose own code calls other deployments."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from ultra_infer.base.errors import suggest
from ultra_infer.base.settings import SettingError
from ultra_infer.ir.tensor import Array
from ultra_infer.runtime.graph_set import Observer
from ultra_infer.runtime.verifying.verdict import Verification, gravest
from ultra_infer.tasks.benchmark import Benchmark
from ultra_infer.tasks.conventions import Conventions
from ultra_infer.tasks.custom_task import CustomTask
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.tuning import Tuning


def nested_role(used_name: str, role: str) -> str:
    """Return what a pipeline calls a graph of a deployment that it uses, such as `finder/model`."""
    return f"{used_name}/{role}"


class UsedTasks(dict[str, Any]):
    """The tasks under a deployment's `uses`, by name."""

    def __missing__(self, name: str) -> Any:
        raise KeyError(f"the deployment's `uses` has no {name!r}. {suggest(name, self)}")


class PipelineConventions(Conventions):
    def check_roles(self, task: str, roles: Collection[str]) -> None:
        if roles:
            raise SettingError(
                ("task",), f"{task} is a pipeline, which has no model of its own. Move the model under `uses`."
            )


class PipelineTuning(Tuning):
    batch_size = "unused"  # A pipeline runs one item at a time, so there is none to search.

    def prepare(self, task: "Pipeline") -> None:
        for used in task.uses.values():
            type(used).tuning.prepare(used)


class PipelineBenchmark(Benchmark):
    """Gives each model the input that it got in the reference run. That set of inputs is the probe.

    An earlier model's error, such as a shifted box, is then not counted against a later one.
    """

    def probe(self, reference: "Pipeline", item: Any) -> dict[str, Any]:
        return reference.first_items(item)

    def outputs(self, task: "Pipeline", probe: Mapping[str, Any]) -> list[Array]:
        return [output for name, item in probe.items() for output in task.uses[name].raw_outputs(item)]


class Pipeline(CustomTask):
    """A task made of other deployments. Set `takes`, and write a `predict` that calls `self.uses[NAME]`."""

    deployment_keys = ("options", "labels", "uses")
    conventions = PipelineConventions()
    tuning = PipelineTuning()
    benchmark = PipelineBenchmark()

    uses: Mapping[str, Any]
    """The loaded tasks of the deployments under `uses`, by name. Closing the pipeline closes them."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.uses = UsedTasks(plan.uses)

    @abstractmethod
    def predict(self, item: Any, /) -> Any:
        """Return the result for one item, which comes decoded: an image is an upright RGB picture in PIL."""

    def warm_up(self) -> None:
        """Warm up each used task too, since the example may not reach them all."""
        for task in self.uses.values():
            task.warm_up()
        super().warm_up()

    def first_items(self, item: Any) -> dict[str, Any]:
        """Run the pipeline, and return the first item that it gives to each used task."""
        with ExitStack() as stack:
            items_by_task = {name: stack.enter_context(_recording_items(task)) for name, task in self.uses.items()}
            self.predict(item)
        return {name: items[0] for name, items in items_by_task.items() if items}

    def raw_outputs(self, item: Any, /) -> list[Array]:
        return PipelineBenchmark().outputs(self, self.first_items(item))

    def graph_inputs(self, item: Any, /) -> dict[str, Mapping[str, Any]]:
        inputs: dict[str, Mapping[str, Any]] = {}
        for name, first_item in self.first_items(item).items():
            for role, feed in self.uses[name].graph_inputs(first_item).items():
                inputs[nested_role(name, role)] = feed
        return inputs

    @contextmanager
    def observing(self, observe: Observer) -> Iterator[None]:
        """Within the block, `observe` sees the runs of every used task's graphs, as `NAME/ROLE`."""

        def observe_use(name: str, role: str, inputs: Mapping[str, Any], outputs: Sequence[Array]) -> None:
            observe(nested_role(name, role), inputs, outputs)

        with ExitStack() as stack:
            for name, task in self.uses.items():
                stack.enter_context(task.observing(partial(observe_use, name)))
            yield

    @contextmanager
    def dumping(self) -> Iterator[dict[str, Array]]:
        """Yield a dict that gets the used deployments' dumps when the block ends."""
        dumps: dict[str, Array] = {}
        with ExitStack() as stack:
            by_use = {name: stack.enter_context(task.dumping()) for name, task in self.uses.items()}
            yield dumps
        for use, tensors in by_use.items():
            dumps.update({nested_role(use, name): array for name, array in tensors.items()})

    @property
    def backend_name(self) -> str:
        return _joined(task.backend_name for task in self.uses.values())

    @property
    def device(self) -> str:
        return _joined(task.device for task in self.uses.values())

    @property
    def precision(self) -> str:
        return _joined(task.precision for task in self.uses.values())

    @property
    def verification(self) -> Verification | None:
        return gravest(task.verification for task in self.uses.values())

    def close(self) -> None:
        """Close every used task, even if one of them raises."""
        with ExitStack() as stack:
            for task in self.uses.values():
                stack.callback(task.close)


@contextmanager
def _recording_items(task: Any) -> Iterator[list[Any]]:
    """Yield a list that gets the items which a task accepts within the block.

    The methods are shadowed on the task itself, since a pipeline may hold it anywhere and not only in `uses`.
    """
    accepted: list[Any] = []

    def record_one(method: Any, item: Any = None, /, *arguments: Any, **keywords: Any) -> Any:
        result = method(item, *arguments, **keywords)  # A diffusion model may be called with no item.
        accepted.append(item)
        return result

    def record_batch(method: Any, items: Iterable[Any], /, *arguments: Any, **keywords: Any) -> Any:
        items = list(items)
        results = method(items, *arguments, **keywords)
        accepted.extend(item for item, result in zip(items, results, strict=True) if not isinstance(result, Exception))
        return results

    recorders: dict[str, Any] = {"predict": record_one, "stream": record_one, "batch_predict": record_batch}
    names = [name for name in recorders if hasattr(task, name)]
    for name in names:
        setattr(task, name, partial(recorders[name], getattr(task, name)))
    try:
        yield accepted
    finally:
        for name in names:
            delattr(task, name)


def _joined(values: Iterable[str]) -> str:
    """Join the distinct values by '+'. A nested pipeline's value may contain '+' already."""
    return "+".join(dict.fromkeys(part for value in values for part in value.split("+")))
