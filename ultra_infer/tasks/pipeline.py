"""`Pipeline`: a task whose own code calls other deployments."""

import copy
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from ultra_infer.base.errors import InferenceError, InputError, suggest
from ultra_infer.base.settings import SettingError
from ultra_infer.ir.tensor import Array
from ultra_infer.runtime.graph_set import Observer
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
        recorders = {name: _Recorder(task) for name, task in self.uses.items()}
        recording_copy = copy.copy(self)
        recording_copy.uses = UsedTasks(recorders)

        # `setup` may have kept a used task in an attribute, which must get the recorder too.
        for attribute, value in vars(self).items():
            for name, task in self.uses.items():
                if value is task:
                    setattr(recording_copy, attribute, recorders[name])

        recording_copy.predict(item)
        return {name: recorder.items[0] for name, recorder in recorders.items() if recorder.items}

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

    def close(self) -> None:
        """Close every used task, even if one of them raises."""
        with ExitStack() as stack:
            for task in self.uses.values():
                stack.callback(task.close)

    def __copy__(self) -> "Pipeline":
        """Share the loaded tasks. The default would go through pickling, and load them all again."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


class _Recorder:
    """Stands in for a used task, and keeps the items that the task has accepted."""

    def __init__(self, task: Any) -> None:
        self._task = task
        self.items: list[Any] = []

    def predict(self, item: Any = None, /, *arguments: Any, **keywords: Any) -> Any:
        """The item has a default because a diffusion model may be called without a prompt."""
        result = self._task.predict(item, *arguments, **keywords)
        self.items.append(item)
        return result

    def stream(self, item: Any, /, *arguments: Any, **keywords: Any) -> Any:
        stream = self._task.stream(item, *arguments, **keywords)
        self.items.append(item)
        return stream

    def batch_predict(self, items: Iterable[Any], *arguments: Any, **keywords: Any) -> Any:
        items = list(items)
        results = self._task.batch_predict(items, *arguments, **keywords)
        for item, result in zip(items, results, strict=True):
            if not isinstance(result, InputError | InferenceError):
                self.items.append(item)
        return results

    def __getattr__(self, name: str) -> Any:
        return getattr(self._task, name)


def _joined(values: Iterable[str]) -> str:
    """Join the distinct values by '+'. A nested pipeline's value may contain '+' already."""
    return "+".join(dict.fromkeys(part for value in values for part in value.split("+")))
