"""One sequence's keys and values, in a slot of a decoder's state."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from ultra_infer.generation.decoder import CACHE_SWITCH, Decoder
from ultra_infer.generation.sampler_graph import PREFIX
from ultra_infer.generation.sampling import Sampler
from ultra_infer.generation.stepping import Stepper
from ultra_infer.ir.tensor import Array
from ultra_infer.runtime.runtime import Runtime


class Cache:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._runtime: Runtime | None = None
        self._stepper: Stepper | None = None
        self._idle: Mapping[str, Array] = {}

    def open(self) -> int:
        """Returns its length, which is 0 again if the decoder has loaded anew."""
        if self._decoder.runtime() is not self._runtime:
            self.close()
            runtime, stepper, self._slot = self._decoder.new_slot()
            self._if_dropped = weakref.finalize(self, stepper.abandon, self._slot)
            self._idle = Sampler().settings(1) if any(i.name.startswith(PREFIX) for i in runtime.inputs) else {}
            self._runtime, self._stepper = runtime, stepper
        return self.length()

    def length(self) -> int:
        return 0 if self._stepper is None else self._stepper.state.length(self._slot)

    def truncate(self, length: int) -> None:
        if self._stepper is not None and self.length() > length:
            self._stepper.state.truncate(self._slot, length)

    def step(
        self, inputs: Mapping[str, Any], fetch: Sequence[str], settings: Mapping[str, Array] | None = None
    ) -> list[Array]:
        assert self._stepper is not None
        sampling = {PREFIX + name: value for name, value in (settings or self._idle).items()}
        single = inputs[self._decoder.spec.tokens].size == 1 and list(fetch) == ["logits"]
        joins = single and not sampling and CACHE_SWITCH not in inputs  # Those are not given by row.
        return self._stepper.step(self._slot, {**inputs, **sampling}, fetch, joins)

    @property
    def first_step(self) -> int:
        """How many tokens the state would rather take into an empty slot at once, or 0."""
        return 0 if self._stepper is None else self._stepper.state.first_step

    def has_company(self) -> bool:
        return self._stepper is not None and self._stepper.is_crowded()

    def pause(self) -> None:
        """It will not ask for a step soon."""
        if self._stepper is not None:
            self._stepper.leave(self._slot)

    def close(self) -> None:
        stepper, self._stepper, self._runtime = self._stepper, None, None
        if stepper is not None and self._if_dropped.detach():
            stepper.release(self._slot)
