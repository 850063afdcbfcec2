"""The contract that every task signs, built in or not.

The loader, the tools, the server and the command line know no task by name. Whatever they need to know, they ask
here, and every answer has a working default.
"""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar, cast

import pydantic
from PIL import Image

from ultra_infer.base.errors import ConfigError, InferenceError, InputError, choose, suggest
from ultra_infer.base.user_code import failing_the_item, failing_the_load
from ultra_infer.ir.tensor import Array
from ultra_infer.runtime.graph_set import GraphSet, Observer
from ultra_infer.runtime.verifying.verdict import Verification
from ultra_infer.tasks import call_options, results
from ultra_infer.tasks.benchmark import Benchmark
from ultra_infer.tasks.conventions import Conventions
from ultra_infer.tasks.items import Item, ItemReader
from ultra_infer.tasks.options import Options as BaseOptions
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.readers import READERS
from ultra_infer.tasks.result_formats import ResultFormat
from ultra_infer.tasks.streaming import in_own_context, with_outcomes
from ultra_infer.tasks.tuning import Tuning

Input = TypeVar("Input")
Result = TypeVar("Result")

ItemError = (InputError, InferenceError)
"""The errors that fail one item, and leave the task usable."""

_BATCHES_AT_ONCE = 4


class Task(ABC, Generic[Input, Result]):
    """Pre- and post-processing around one or more graphs. `ultra_infer.load` makes one."""

    task: str
    """Its name: that of its entry point, or else of its class."""
    takes: ClassVar[str]
    """The kind of item: 'image', 'text', 'audio', 'arrays' or 'json'. Any other kind needs its own `item_reader`."""
    gives: ClassVar[Literal["data", "image"]] = "data"
    """An image cannot be printed, so `run` asks for --output before it makes one."""
    api: ClassVar[Literal["predict", "tensors", "embeddings", "chat", "ranking", "transcription"]] = "predict"
    """Which of the server's protocols it speaks. docs/extending.md lists what each needs of a task."""

    Options: ClassVar[type[pydantic.BaseModel]] = BaseOptions
    """The schema of the deployment's `options`."""
    fixed_options: ClassVar[tuple[str, ...]] = ()
    """The options that are read when the task is loaded, and so cannot be given for one call."""
    request_text_options: ClassVar[tuple[str, ...]] = ()
    """The options that a request may set although they hold text. Numbers, booleans and choices need no listing."""
    deployment_keys: ClassVar[tuple[str, ...]] = ("options",)
    """Which of `options`, `labels`, `preprocess` and `uses` it reads. A deployment that sets another is refused."""
    output_suffixes: ClassVar[tuple[str, ...]] = ()
    """The files that `save` can write, the usual one first. With none, that depends on the result."""
    result_formats: ClassVar[Mapping[str, ResultFormat]] = {}
    """The other tools' formats, by name, in which `batch --also` can write a job's results."""
    measurement_keys: ClassVar[tuple[str, ...]] = ()
    """The keys of a result that measure the run. `batch` writes them beside the result, and not in it."""

    conventions: ClassVar[Conventions] = Conventions()
    tuning: ClassVar[Tuning] = Tuning()
    benchmark: ClassVar[Benchmark] = Benchmark()

    warm_up_error: InferenceError | None = None
    """How the example failed in `warm_up`. That is not raised, since a made-up item may not suit the model."""

    _reload: tuple[Callable[..., Any], tuple[Any, ...]] | None = None

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "task" not in vars(cls):
            cls.task = cls.__name__

    def __init__(self, graphs: GraphSet, batch_size: int = 1) -> None:
        self._graphs = graphs
        self.batch_size = batch_size

    # Loading

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        """Build the task for a deployment, and load its graphs."""
        task = cls(plan.graphs, plan.batch_size or 1)
        plan.graphs.load()
        return task

    @classmethod
    def for_parts(cls) -> "type[Task[Any, Any]]":
        """Return the task that `export` names for a folder of several graphs."""
        return cls

    def pickle_as(self, function: Callable[..., Self], *arguments: Any) -> None:
        """Make the task pickle as a call that loads it again, since an engine cannot be pickled."""
        self._reload = (function, arguments)

    def warm_up(self) -> None:
        """Run the example once, if there is one, so that no choice or compilation waits for the first real item."""
        with contextlib.suppress(InputError):
            with failing_the_load(f"{type(self).__name__}.example"):
                example = self.example()
            (outcome,) = self.batch_predict([example], errors="return")
            self.warm_up_error = outcome if isinstance(outcome, InferenceError) else None

    # Options

    @property
    def options(self) -> Any:
        """The deployment's `options`. During a call that gives some of its own, those replace them."""
        return call_options.options_in_force(self, self._deployment_options)

    @options.setter
    def options(self, options: Any) -> None:
        self._deployment_options = options

    def using_options(self, changes: Mapping[str, Any]) -> AbstractContextManager[None]:
        """Check the changes, and return a context within which this thread's calls have them as `options`."""
        if not changes:
            return contextlib.nullcontext()
        changed = call_options.changed_options(getattr(self, "options", None), changes, self.fixed_options)
        return call_options.putting_in_force(self, changed)

    # Predicting

    @abstractmethod
    def predict(self, item: Input, /) -> Result:
        """Return the result for one item."""

    @abstractmethod
    def example(self) -> Input:
        """Return a made-up item, for warming up and timing."""

    def batch_predict(self, items: Iterable[Input], *, errors: str = "raise", **options: Any) -> list[Any]:
        """Return a result for each item. With `errors="return"`, a bad item's error stands in its place.

        Further keywords replace the deployment's options for this call.
        """
        items = self._checked(items, errors)
        with self.using_options(options):
            return self._collect(self._predict_lazily(items), errors)

    def predict_frames(self, frames: Iterable[Input], **options: Any) -> Generator[tuple[Input, Result]]:
        """Yield each frame of a video, or each page of a document, with its result. `ui.frames` gives those.

        Later frames are decoded while the model runs. A live source is never read ahead, since that would add lag.
        """
        frames = self._checked(frames, "raise")
        return in_own_context(self.using_options(options), self._predict_frames(frames))

    def frame_follower(self) -> Callable[[Result], Result]:
        """Return what `predict_frames` passes the results of one video through, in order, such as a tracker."""
        return lambda result: result

    def _predict_frames(self, frames: Iterable[Input]) -> Generator[tuple[Input, Result]]:
        follow = self.frame_follower()
        if getattr(frames, "is_live", False):
            pairs = ((frame, self.predict(frame)) for frame in frames)
        else:
            pairs = with_outcomes(frames, self._predict_lazily)
        with contextlib.closing(pairs):
            for frame, outcome in pairs:
                if isinstance(outcome, Exception):
                    raise outcome
                yield frame, follow(outcome)

    def predict_items(self, items: Sequence[Item]) -> list[Any]:
        """Return the result or the error of each item that a command or the server has read."""
        return without_item_numbers(self.batch_predict([item.value for item in items], errors="return"))

    @property
    def items_at_once(self) -> int:
        """How many items a command hands over at a time: several batches, so that one is read while another runs."""
        return self.batch_size * _BATCHES_AT_ONCE

    def _predict_lazily(self, items: Iterable[Input]) -> Generator[Result | Exception]:
        """Yield each item's result or error, in batches unless that would go around a subclass's `predict`."""
        return self._predict_one_by_one(items) if self._overrides_batched_predict() else self._predict_all(items)

    def _predict_all(self, items: Iterable[Input]) -> Generator[Result | Exception]:
        """Yield each item's result or error, in order. A task whose model takes batches overrides this."""
        return self._predict_one_by_one(items)

    def _predict_one_by_one(self, items: Iterable[Input]) -> Generator[Result | Exception]:
        """Yield each item's result or error from a call to `predict` of its own."""
        remaining = iter(items)
        while batch := list(itertools.islice(remaining, self.batch_size)):
            yield from self._predict_batch(batch)

    def _predict_batch(self, items: Sequence[Input]) -> Iterable[Result | Exception]:
        """Yield the outcomes of at most `batch_size` items."""
        for item in items:
            try:
                with self._guarding_predict():
                    result = self.predict(item)
            except ItemError as error:
                yield error
            else:
                yield result

    def _overrides_batched_predict(self) -> bool:
        """Tell whether a subclass overrides `predict`, but inherits a `_predict_all` that would not call it."""
        for cls in type(self).__mro__:
            if "_predict_all" in vars(cls):
                return False
            if "predict" in vars(cls):
                return True
        return False

    def _guarding_predict(self) -> AbstractContextManager[None]:
        """Make any exception in a plugin's `predict` fail only its item.

        A task that a program has constructed itself, and not through `load`, raises its exceptions unchanged.
        """
        is_built_in = type(self).predict.__module__.startswith(f"{__package__}.")
        if is_built_in or self._reload is None:
            return contextlib.nullcontext()
        return failing_the_item(f"{type(self).__name__}.predict")

    def _checked(self, items: Iterable[Input], errors: str) -> Iterable[Input]:
        """Return the items, after checking the arguments of `batch_predict`."""
        _returns_errors(errors)
        if isinstance(items, str | bytes | Path | Mapping) or not isinstance(items, Iterable):
            raise InputError(f"batch_predict takes a list of items, got {type(items).__name__}. Use predict.")
        return items

    def _collect(self, outcomes: Generator[Result | Exception], errors: str) -> list[Any]:
        """Return the outcomes as a list. Each error gets its item's number, and is raised unless `errors` says not."""
        collected: list[Any] = []
        with contextlib.closing(outcomes):
            for number, outcome in enumerate(outcomes):
                if not isinstance(outcome, ItemError):
                    collected.append(outcome)
                    continue
                numbered = type(outcome)(f"item {number}: {outcome}")
                numbered.__cause__ = outcome
                if not _returns_errors(errors):
                    raise numbered
                collected.append(numbered)
        return collected

    # Reading items, and showing results

    @classmethod
    def item_reader(cls) -> ItemReader:
        """Return what reads this task's items from arguments, rows and requests."""
        takes = getattr(cls, "takes", None)
        if not isinstance(takes, str):
            raise ConfigError(f"{cls.__name__} must say what it takes, as in takes = 'image'. {suggest('', READERS)}")
        if takes not in READERS:
            raise ConfigError(f"{cls.__name__} takes {takes!r}, which is no kind of item. {suggest(takes, READERS)}")
        return READERS[takes]

    def decode_item(self, item: Input) -> Any:
        """Return an item in the form that `draw` and `save` get, such as a PIL image for a path."""
        return self.item_reader().decode(item, getattr(self, "options", None))

    def result_as_json(self, result: Result) -> Any:
        """Return a result as plain data, for --json, batch jobs and the server."""
        if isinstance(result, Image.Image):
            return {"width": result.width, "height": result.height}
        return results.as_plain(result)

    def result_as_text(self, result: Result) -> str:
        """Return a result as `run` prints it."""
        return results.as_text(result)

    def draw(self, result: Result, item: Any) -> Image.Image | None:
        """Return a picture of a result, or None if it has none. The default calls the result's own `draw`."""
        if isinstance(result, Image.Image):
            return result
        if results.has_method(result, "draw"):
            return cast(Image.Image, cast(Any, result).draw(item))
        return None

    def save(self, result: Result, item: Any, path: Path) -> None:
        """Write a result for `run --output`: as a picture, by its own `save`, or as JSON, text or arrays."""
        picture = self.draw(result, item) if path.suffix.lower() in results.PICTURE_SUFFIXES else None
        if picture is not None:
            picture.save(path)
        elif results.has_method(result, "save"):
            cast(Any, result).save(path)
        else:
            results.write_result(result, path)

    def output_suffix(self, result: Result) -> str:
        """Return the suffix of a result's file, where --output names only a folder."""
        if self.output_suffixes:
            return self.output_suffixes[0]
        if isinstance(result, Image.Image) or results.has_method(result, "draw") or type(self).draw is not Task.draw:
            return ".png"
        if results.has_method(result, "save"):
            return ""  # Only that method knows its format.
        return ".json" if results.arrays_of(result) is None else ".npz"

    # Looking inside

    @abstractmethod
    def raw_outputs(self, item: Input, /) -> list[Array]:
        """Return the model's numbers before post-processing, for comparing backends and precisions."""

    def graph_inputs(self, item: Input, /) -> dict[str, Mapping[str, Any]]:
        """Return what each graph is first given for this item, by role."""
        return self._inputs_during(lambda: self.raw_outputs(item))

    def observing(self, observe: Observer) -> AbstractContextManager[None]:
        """Within the block, `observe` gets the role, inputs and outputs of each graph that this thread runs."""
        return self._graphs.observing(observe)

    def dumping(self) -> AbstractContextManager[dict[str, Array]]:
        """Yield a dict that gets the tensors which the deployment's `dumps` name, as this thread makes them."""
        return self._graphs.dumping()

    def _inputs_during(self, call: Callable[[], object]) -> dict[str, Mapping[str, Any]]:
        first_inputs: dict[str, Mapping[str, Any]] = {}

        def keep_first(role: str, inputs: Mapping[str, Any], outputs: object) -> None:
            first_inputs.setdefault(role, inputs)

        with self.observing(keep_first):
            call()
        return first_inputs

    @property
    def backend_name(self) -> str:
        """The backends in use, joined by '+' if the graphs differ."""
        return self._graphs.backend_name

    @property
    def device(self) -> str:
        return self._graphs.device

    @property
    def precision(self) -> str:
        return self._graphs.precision

    @property
    def verification(self) -> Verification | None:
        """Of the verdicts on the graphs, the one that needs the most attention. It is None before the first check."""
        return self._graphs.verification

    def close(self) -> None:
        """Free the engines. A second call does nothing."""
        self._graphs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._reload is None:
            raise TypeError("only a task that came from `load` can be pickled")
        return self._reload

    def __repr__(self) -> str:
        return f"<{self.task} task on {self.backend_name}, {self.precision}>"


def without_item_numbers(outcomes: Iterable[Any]) -> list[Any]:
    """Undo the numbering of errors by `batch_predict`, for a caller that names the items itself."""
    return [outcome.__cause__ or outcome if isinstance(outcome, Exception) else outcome for outcome in outcomes]


def _returns_errors(errors: str) -> bool:
    return choose("value for errors", errors, ("raise", "return")) == "return"
