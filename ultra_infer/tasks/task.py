"""What every task has in common, and the task of a bare model."""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from ultra_infer.base.errors import InferenceError, InputError, choose
from ultra_infer.ir.shapes import ShapeRange
from ultra_infer.ir.tensor import Array, TensorInfo
from ultra_infer.runtime.graph_set import GraphSet
from ultra_infer.runtime.inputs import sample_inputs

MAIN = "model"
"""The role of a task's only graph."""

Item = TypeVar("Item")
Result = TypeVar("Result")
ItemError = (InputError, InferenceError)


class Task(ABC, Generic[Item, Result]):
    """Pre- and post-processing around one or more graphs. `ultra_infer.load` makes one."""

    task: ClassVar[str]
    """Its name in a deployment file."""
    takes: ClassVar[str]
    """What an item is: 'image', 'text', 'prompt' (texts and images, or a chat) or 'arrays'."""

    _recipe: tuple[Any, ...] | None = None

    def __init__(self, graphs: GraphSet, batch_size: int = 1) -> None:
        self._graphs = graphs
        self.batch_size = batch_size

    @abstractmethod
    def predict(self, item: Item, /) -> Result: ...

    @abstractmethod
    def example(self) -> Item:
        """A made-up item, for warming up and timing."""

    @abstractmethod
    def raw_outputs(self, item: Item, /) -> list[Array]:
        """The model's numbers before post-processing, for comparing backends and precisions."""

    def graph_inputs(self, item: Item, /) -> dict[str, Mapping[str, Any]]:
        """By role, what each graph is first given for this item."""
        return self._inputs_during(lambda: self.raw_outputs(item))

    def _inputs_during(self, call: Callable[[], object]) -> dict[str, Mapping[str, Any]]:
        given: dict[str, Mapping[str, Any]] = {}

        def keep(role: str, inputs: Mapping[str, Any], outputs: object) -> None:
            given.setdefault(role, inputs)

        with self._graphs.observing(keep):
            call()
        return given

    def dumping(self) -> AbstractContextManager[dict[str, Array]]:
        """Yields a dict that gets the tensors which the deployment's `dumps` name, as this thread makes them."""
        return self._graphs.dumping()

    def warm_up(self) -> None:
        """Makes the choices and the programs that wait for a first item, where an example can be made up."""
        with contextlib.suppress(InputError):
            self.batch_predict([self.example()], errors="return")

    def batch_predict(self, items: Iterable[Item], *, errors: str = "raise") -> list[Any]:
        """A result for each item. With `errors="return"`, a bad item's error stands in its place."""
        return self._collect(self._predict_all(self._checked(items, errors)), errors)

    def _checked(self, items: Iterable[Item], errors: str) -> Iterable[Item]:
        _keeps(errors)
        if isinstance(items, str | bytes | Path | Mapping) or not isinstance(items, Iterable):
            raise InputError(f"batch_predict takes a list of items, got {type(items).__name__}. Use predict.")
        return items

    def _collect(self, outcomes: Generator[Result | Exception], errors: str) -> list[Any]:
        results: list[Any] = []
        with contextlib.closing(outcomes):
            for result in outcomes:
                if isinstance(result, ItemError):
                    cause, result = result, type(result)(f"item {len(results)}: {result}")
                    result.__cause__ = cause
                    if not _keeps(errors):
                        raise result
                results.append(result)
        return results

    def _predict_all(self, items: Iterable[Item]) -> Generator[Result | Exception]:
        """In order, each item's result or its error."""
        remaining = iter(items)
        while batch := list(itertools.islice(remaining, self.batch_size)):
            yield from self._predict_batch(batch)

    def _predict_batch(self, items: Sequence[Item]) -> Iterable[Result | Exception]:
        """At most `batch_size` items. A task whose model takes batches runs them together."""
        for item in items:
            try:
                yield self.predict(item)
            except ItemError as error:
                yield error

    @property
    def backend_name(self) -> str:
        return self._graphs.backend_name

    @property
    def device(self) -> str:
        return self._graphs.device

    @property
    def precision(self) -> str:
        return self._graphs.precision

    def close(self) -> None:
        self._graphs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """It pickles as its configuration, and loads again where it is unpickled."""
        if self._recipe is None:
            raise TypeError("only a task that came from `load` can be pickled")
        return self._recipe

    def __repr__(self) -> str:
        return f"<{self.task} task on {self.backend_name}, {self.precision}>"


def _keeps(errors: str) -> bool:
    return choose("value for errors", errors, ("raise", "return")) == "return"


class TensorResult(dict[str, Array]):
    """Arrays by output name."""

    def to_dict(self) -> dict[str, Any]:
        return {name: array.tolist() for name, array in self.items()}


class TensorTask(Task[Mapping[str, Any], TensorResult]):
    task = "tensor"
    takes = "arrays"
    _role: ClassVar[str | None] = MAIN

    def __init__(self, graphs: GraphSet, shapes: Mapping[str, ShapeRange]) -> None:
        super().__init__(graphs)
        self._shapes, self._signature = shapes, graphs.signature(self._role)

    @property
    def inputs(self) -> list[TensorInfo]:
        """Those that the host tensors do not hold."""
        return [info for info in self._signature.inputs if info.name not in self._graphs.host_tensors]

    @property
    def outputs(self) -> list[TensorInfo]:
        return list(self._signature.outputs)

    def predict(self, inputs: Mapping[str, Any], /) -> TensorResult:
        names = (info.name for info in self.outputs)
        return TensorResult(zip(names, self.raw_outputs(inputs), strict=True))

    def example(self) -> Mapping[str, Any]:
        if (inputs := sample_inputs(self.inputs, self._shapes)) is None:
            dynamic = ", ".join(str(info) for info in self.inputs if not info.is_static)
            raise InputError(f"the model has dynamic inputs ({dynamic}). Give an .npz file, or set `shapes`.")
        return inputs

    def raw_outputs(self, inputs: Mapping[str, Any], /) -> list[Array]:
        return self._graphs.run(self._role, inputs)


class ChainTask(TensorTask):
    """Graphs in order, wired by their tensors' names."""

    task = "chain"
    _role = None
