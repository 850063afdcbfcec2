"""The tasks for models with no pre- or post-processing, which take arrays and give arrays."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

from ultra_infer.base.errors import InputError
from ultra_infer.ir.shapes import ShapeRange
from ultra_infer.ir.tensor import Array, TensorInfo
from ultra_infer.runtime.agreement import relative_error
from ultra_infer.runtime.graph_set import GraphSet, parts_of
from ultra_infer.runtime.inputs import sample_inputs
from ultra_infer.tasks.conventions import MAIN, Conventions
from ultra_infer.tasks.items import ItemReader
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.readers import ArraysReader
from ultra_infer.tasks.task import Task
from ultra_infer.tasks.tuning import Metric, Tally, Tuning


class TensorResult(dict[str, Array]):
    """A model's outputs by name."""

    def to_dict(self) -> dict[str, Any]:
        return {name: array.tolist() for name, array in self.items()}


class GraphInputsReader(ArraysReader):
    """An item is the graph's own inputs, so `trace` can hand it to any graph of a chain."""

    mapping_is_graph_inputs = True


def _compare_outputs(got: TensorResult, expected: TensorResult) -> Tally:
    """Return the error over all outputs. Each input counts as one unit."""
    return relative_error(list(got.values()), list(expected.values())), 1


class TensorTuning(Tuning):
    metric = Metric(
        description="the largest difference over the largest value",
        limit=0.01,
        unit="inputs",
        compare=_compare_outputs,
        min_units=8,
        aggregate="worst",
    )
    batch_size = "unused"  # The caller's arrays have their own first axis, so there is none to search.
    items_are_graph_inputs = True


class TensorTask(Task[Mapping[str, Any], TensorResult]):
    """One model with no pre- or post-processing."""

    task = "tensor"
    takes = "arrays"
    api = "tensors"
    deployment_keys = ()
    output_suffixes = (".npz",)
    tuning = TensorTuning()

    _role: ClassVar[str | None] = MAIN
    """The graph to run. None runs all graphs in order."""

    def __init__(self, graphs: GraphSet, shapes: Mapping[str, ShapeRange]) -> None:
        super().__init__(graphs)
        self._shapes = shapes
        self._signature = graphs.signature(self._role)

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        plan.graphs.load()
        return cls(plan.graphs, plan.shapes)

    @classmethod
    def for_parts(cls) -> "type[ChainTask]":
        """A model that is exported in parts becomes a chain."""
        return ChainTask

    @classmethod
    def item_reader(cls) -> ItemReader:
        return GraphInputsReader()

    @property
    def inputs(self) -> list[TensorInfo]:
        """The model's inputs, without those that the deployment's `host_tensors` file supplies."""
        return [info for info in self._signature.inputs if info.name not in self._graphs.host_tensors]

    @property
    def outputs(self) -> list[TensorInfo]:
        return list(self._signature.outputs)

    def predict(self, inputs: Mapping[str, Any], /) -> TensorResult:
        names = [info.name for info in self.outputs]
        return TensorResult(zip(names, self.raw_outputs(inputs), strict=True))

    def example(self) -> Mapping[str, Any]:
        inputs = sample_inputs(self.inputs, self._shapes)
        if inputs is None:
            dynamic = ", ".join(str(info) for info in self.inputs if not info.is_static)
            raise InputError(f"the model has dynamic inputs ({dynamic}). Give an .npz file, or set `shapes`.")
        return inputs

    def raw_outputs(self, inputs: Mapping[str, Any], /) -> list[Array]:
        return self._graphs.run(self._role, inputs)

    def result_as_json(self, result: TensorResult) -> Any:
        return result.to_dict()


class ChainConventions(Conventions):
    def check_roles(self, task: str, roles: Collection[str]) -> None:
        """Accept any roles, since only their order matters."""


class ChainTask(TensorTask):
    """Several graphs that run in order, wired by their tensors' names."""

    task = "chain"
    conventions = ChainConventions()

    _role = None


def task_for_bare_graphs(roles: Collection[str]) -> str:
    """Return the name of the task for graphs that no task recognises."""
    is_one_model = parts_of(MAIN, roles) == list(roles)  # Every role is `model` or `model.N`.
    return TensorTask.task if is_one_model else ChainTask.task
