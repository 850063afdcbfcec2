"""Running a text encoder's graph on rows of tokens, in batches of similar length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ultra_infer.base.errors import ModelError
from ultra_infer.ir.shapes import ShapeRange
from ultra_infer.ir.tensor import Array
from ultra_infer.nn import CONTEXT_KEY
from ultra_infer.tasks.batching import run_or_isolate
from ultra_infer.tasks.conventions import MAIN
from ultra_infer.tasks.input_ranges import Between, axes_of, input_ranges
from ultra_infer.tasks.plan import Plan

_OPTIONAL_INPUTS = ("attention_mask", "token_type_ids", "position_ids")
_DEFAULT_BATCH_SIZE = 32
_USUAL_TOKENS = 64
"""The length that an engine should tune its kernels for."""


@dataclass(frozen=True)
class _BatchLimits:
    """What ends a batch before it has `batch_size` rows."""

    tokens: int
    """The most tokens, padding included."""
    length_ratio: float
    """The longest row has at most this many times the tokens of the shortest, plus `slack`."""
    slack: int


_CPU_LIMITS = _BatchLimits(tokens=1024, length_ratio=1.1, slack=2)
"""A CPU is slower on tensors that outgrow its caches, and padding costs it as much as text."""
_DEVICE_LIMITS = _BatchLimits(tokens=2**16, length_ratio=1.5, slack=8)


@dataclass(frozen=True)
class TokenRow:
    """The tokens of one text or of one pair, with the model's special tokens around them."""

    ids: Sequence[int]
    type_ids: Sequence[int]
    is_truncated: bool = False


class EncoderRunner:
    """Pads rows of tokens to what a graph takes, and returns each row's part of one of its outputs."""

    def __init__(self, plan: Plan, max_length: int, output_name: str) -> None:
        """If the graph has no output called `output_name`, its first is used."""
        self._graphs = plan.graphs
        signature = plan.graphs.signature(MAIN)
        self._inputs = {info.name: info for info in signature.inputs}
        _check_input_names(list(self._inputs))
        output_names = [info.name for info in signature.outputs]
        self._output_index = output_names.index(output_name) if output_name in output_names else 0
        self.output = signature.outputs[self._output_index]
        self._limits = _CPU_LIMITS if plan.graphs.device == "cpu" else _DEVICE_LIMITS

        shape = self._inputs["input_ids"].shape or (-1, -1)
        if len(shape) != 2:
            raise ModelError(f"a text model's input_ids are [batch, tokens], got {self._inputs['input_ids']}")
        # Each of these is 0 where the model takes any size.
        self._fixed_rows, self._fixed_length = (max(size, 0) for size in shape)
        stated_limit = int(signature.metadata.get(CONTEXT_KEY, 0))
        self.max_tokens = min(limit for limit in (max_length, self._fixed_length, stated_limit) if limit)

        # A batch is padded up to these.
        self._min_rows = self._fixed_rows
        self._min_length = self._fixed_length
        self._allowed_shapes = allowed = plan.shapes.get("input_ids")
        self.batch_size = plan.batch_size or _DEFAULT_BATCH_SIZE
        if "attention_mask" not in self._inputs:
            self.batch_size = 1  # Without a mask, padding would change the answer.
        elif self._fixed_rows:
            self.batch_size = self._fixed_rows
        if "attention_mask" in self._inputs and allowed is not None and len(allowed.min) == 2:
            self._min_rows, self._min_length = allowed.min
            self.batch_size = min(self.batch_size, max(allowed.max[0], 1))

    def load(self, trial: Sequence[TokenRow]) -> None:
        """Load the graph. It is verified on the `trial`, and `backend: fastest` times the backends on that."""
        self._graphs.expect_shapes(MAIN, self._input_ranges())
        self._graphs.load({MAIN: self._feed(trial[: self.batch_size])})

    def run(self, rows: Sequence[TokenRow]) -> Iterator[tuple[int, Array | Exception]]:
        """Yield each row's index with its output or its error, from the shortest row on.

        An output for each token comes without the padding. It is a view of the whole batch's output.
        """
        with self._graphs.loop(MAIN):
            for indexes in self._batches([len(row.ids) for row in rows]):
                outputs = run_or_isolate(self._run_batch, [rows[index] for index in indexes])
                yield from zip(indexes, outputs, strict=True)

    def _batches(self, lengths: Sequence[int]) -> Iterator[list[int]]:
        """Yield the indexes of `lengths` in batches, so that little of a batch is padding."""
        batch: list[int] = []
        for index in sorted(range(len(lengths)), key=lengths.__getitem__):
            if batch and not self._has_room(len(batch), shortest=lengths[batch[0]], length=lengths[index]):
                yield batch
                batch = []
            batch.append(index)
        if batch:
            yield batch

    def _has_room(self, rows: int, shortest: int, length: int) -> bool:
        """Return whether a batch should take another row, which has `length` tokens and is its longest."""
        if rows == self.batch_size:
            return False
        if rows < self._min_rows:
            return True
        limits = self._limits
        is_similar = length <= max(limits.length_ratio * shortest + limits.slack, self._min_length)
        return is_similar and (rows + 1) * length <= limits.tokens

    def _run_batch(self, rows: Sequence[TokenRow]) -> list[Array]:
        output = self._graphs.run(MAIN, self._feed(rows))[self._output_index].astype(np.float32, copy=False)
        if output.ndim < 3:
            return list(output.reshape(len(output), -1)[: len(rows)])
        return [tokens[: len(row.ids)] for tokens, row in zip(output, rows, strict=False)]

    def _feed(self, rows: Sequence[TokenRow]) -> dict[str, Array]:
        """Return the model's inputs, padded on the right. A model that needs more rows gets the last one again."""
        rows = [*rows, *[rows[-1]] * (self._min_rows - len(rows))]
        lengths = [len(row.ids) for row in rows]
        positions = np.arange(max(self._min_length, *lengths))
        is_token = positions < np.array(lengths)[:, None]

        input_ids = np.zeros(is_token.shape, np.int64)
        input_ids[is_token] = np.concatenate([row.ids for row in rows])
        type_ids = np.zeros_like(input_ids)
        type_ids[is_token] = np.concatenate([row.type_ids for row in rows])
        values = {
            "input_ids": input_ids,
            "attention_mask": is_token,
            "token_type_ids": type_ids,
            "position_ids": np.where(is_token, positions, 0),
        }
        return {name: values[name].astype(info.dtype) for name, info in self._inputs.items()}

    def _input_ranges(self) -> dict[str, ShapeRange]:
        """Return the range that `_feed` stays in. All inputs have one shape, so they follow the ids' `shapes`."""
        if self._allowed_shapes is not None:
            axes = axes_of(self._allowed_shapes)
        else:
            rows = self._fixed_rows or Between(1, 1, self.batch_size)
            tokens = self._fixed_length or Between(1, min(_USUAL_TOKENS, self.max_tokens), self.max_tokens)
            axes = [rows, tokens]
        return input_ranges(self._inputs.values(), dict.fromkeys(self._inputs, axes))


def _check_input_names(names: list[str]) -> None:
    """Raise a ModelError unless the model takes token ids, and nothing that a tokenizer cannot make."""
    unknown = set(names) - {"input_ids", *_OPTIONAL_INPUTS}
    if "input_ids" not in names or unknown:
        raise ModelError(f"a text model takes input_ids and some of {_OPTIONAL_INPUTS}, got {names}")
