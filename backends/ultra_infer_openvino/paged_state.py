"""This module holds a decoder's KV cache in pages, for a model that `make_paged` has rewritten.

A slot (one sequence) is a list of pages, each of 32 positions. A step only tells the engine its slots' lists.
"""

import heapq
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ultra_infer_openvino import engine, paged_attention
from ultra_infer_openvino.buffers import input_ports, run_request
from ultra_infer_openvino.integer_checks import IntegerCheck, apply_checks
from ultra_infer_openvino.paged_attention import TABLE_INPUTS, PagedDecoder

_PAGE_SIZE = 32
"""The CPU plugin has no other."""
_FEWEST_PAGES = 64


class _PagePool:
    """The tensors of the KV cache, which a request reads and writes in place. Their first axis counts pages.

    The engine chooses their type and their layout. The memory of a page is touched only once it is taken.
    """

    def __init__(self, request: Any, ports: Mapping[int, Any]) -> None:
        self._request = request
        self._ports = ports
        self._tensors: dict[int, Any] = {}
        self._capacity = 0
        self._pages_ever_taken = 0
        self._returned: list[int] = []
        """A heap of the pages that are free again."""

    def take(self) -> int:
        """Return a page of zeros. A kernel may multiply what it does not need by zero, which a NaN would spoil."""
        if not self._returned:
            if self._pages_ever_taken == self._capacity:
                self._resize(max(2 * self._capacity, _FEWEST_PAGES))
            self._returned.append(self._pages_ever_taken)
            self._pages_ever_taken += 1
        for tensor in self._tensors.values():
            tensor.data[self._returned[0]] = 0
        return heapq.heappop(self._returned)

    def give_back(self, pages: Sequence[int]) -> None:
        """Free some pages. Once all are free, a pool that has grown gives up its memory."""
        for page in pages:
            heapq.heappush(self._returned, page)
        if len(self._returned) == self._pages_ever_taken and self._capacity > _FEWEST_PAGES:
            self._returned = []
            self._pages_ever_taken = 0
            self._resize(_FEWEST_PAGES)

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Give each target page the contents of its source."""
        for tensor in self._tensors.values():
            tensor.data[list(targets)] = tensor.data[list(sources)]

    def _resize(self, capacity: int) -> None:
        """Replace the tensors one at a time, so that only one of them is there twice."""
        used = self._pages_ever_taken
        self._capacity = min(self._capacity, capacity)  # This holds for every tensor, even if memory runs out.
        for index, port in self._ports.items():
            page_shape = [size.get_length() for size in list(port.get_partial_shape())[1:]]
            tensor = engine.module().Tensor(port.get_element_type(), [capacity, *page_shape])
            if used:
                tensor.data[:used] = self._tensors[index].data[:used]
            self._request.set_input_tensor(index, tensor)
            self._tensors[index] = tensor
        self._capacity = capacity


class PagedState:
    """The `State` for a compiled model with PagedAttention. The engine never reads past a slot's length."""

    def __init__(
        self, compiled_model: Any, decoder: PagedDecoder, slots: int, integer_checks: Sequence[IntegerCheck]
    ) -> None:
        names = [*(info.name for info in decoder.graph.inputs), *TABLE_INPUTS, *decoder.cache_names]
        ports = input_ports(compiled_model, names)
        cache_ports = [ports.pop(name) for name in decoder.cache_names]
        self._input_ports = ports
        self._request = compiled_model.create_infer_request()
        self._pool = _PagePool(self._request, {index: compiled_model.input(index) for index in cache_ports})
        self._spec = decoder.spec
        self._integer_checks = [check for check in integer_checks if check.input_name not in decoder.spec.owned]
        self._result_names = [info.name for info in decoder.graph.outputs]
        self._lengths = [0] * slots
        self._pages: list[list[int]] = [[] for _ in range(slots)]
        self._new_tensor = engine.module().Tensor

    def step(
        self, inputs: Mapping[str, NDArray[Any]], slots: Sequence[int], fetch: Sequence[str]
    ) -> list[NDArray[Any]]:
        """Append the inputs' tokens to the slots, and return the outputs named in `fetch`, with a row for each slot."""
        inputs = apply_checks(self._integer_checks, inputs)
        token_count = inputs[self._spec.tokens].shape[1]
        lengths = [self._lengths[slot] for slot in slots]
        pages = [self._pages_for(slot, self._lengths[slot] + token_count) for slot in slots]
        feed = {
            **inputs,
            str(self._spec.lengths): np.array(lengths, np.int64),
            paged_attention.PAST_LENGTHS: np.array(lengths, np.int32),
            paged_attention.TOKEN_STARTS: np.arange(len(slots) + 1, dtype=np.int32) * token_count,
            paged_attention.PAGES: np.array(list(itertools.chain(*pages)), np.int32),
            paged_attention.PAGE_STARTS: np.cumsum([0, *map(len, pages)], dtype=np.int32),
            paged_attention.LONGEST_LENGTH: np.array(max(lengths) + token_count, np.int32),
        }
        tensors = {port: self._new_tensor(feed[name]) for name, port in self._input_ports.items()}
        run_request(self._request, tensors, share_outputs=True)

        results = [self._request.get_output_tensor(self._result_names.index(name)).data.copy() for name in fetch]
        for slot in slots:
            self._lengths[slot] += token_count
        return results

    def length(self, slot: int) -> int:
        """Return the number of positions that the slot holds."""
        return self._lengths[slot]

    def truncate(self, slot: int, length: int) -> None:
        """Forget all but the slot's first `length` positions."""
        self._lengths[slot] = length
        kept = math.ceil(length / _PAGE_SIZE)
        freed = self._pages[slot][kept:]
        del self._pages[slot][kept:]
        self._pool.give_back(freed)

    def copy(self, source: int, target: int, length: int) -> None:
        """Give an empty slot pages of its own, with the first `length` positions of another slot."""
        targets = self._pages_for(target, length)
        self._pool.copy(self._pages[source][: len(targets)], targets)
        self._lengths[target] = length

    def close(self) -> None:
        """Free the request, and the cache."""
        self._request = None
        self._pool = _PagePool(None, {})

    def _pages_for(self, slot: int, length: int) -> list[int]:
        """Return the pages for a slot's first `length` positions, and take those that it lacks."""
        count = math.ceil(length / _PAGE_SIZE)
        pages = self._pages[slot]
        while len(pages) < count:
            pages.append(self._pool.take())
        return pages[:count]
