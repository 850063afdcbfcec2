"""A job that goes on after its prompt, with a token for each step of the decoder."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from ultra_infer.base.errors import InferenceError
from ultra_infer.generation.device_sampler import Settings
from ultra_infer.generation.images import ImageEncoder
from ultra_infer.generation.jobs import Job
from ultra_infer.generation.prefix_cache import CacheOwner
from ultra_infer.generation.prompts import Prompt
from ultra_infer.generation.results import FinishReason
from ultra_infer.generation.token_picker import PickedToken, TokenPicker
from ultra_infer.ir.tensor import Array

_MAX_UNREAD_TOKENS = 32
"""A job whose client is this far behind leaves the shared steps, until the client has caught up."""


@dataclass(frozen=True)
class GeneratedToken:
    """A token on its way to the client."""

    picked: PickedToken
    seconds: float
    """How long the turn took to give it."""
    finish_reason: FinishReason | None
    """Why no token follows this one, if none does."""


class GenerationJob(Job):
    """Reads a prompt, and then generates up to `max_tokens` into the queue `unread`.

    The prompt's last token always gets a decode step, so that a cached prompt rounds as a new one does.
    """

    def __init__(
        self,
        sequence: Prompt,
        owner: CacheOwner,
        images: ImageEncoder | None,
        max_reuse: int,
        picker: TokenPicker,
        max_tokens: int,
    ) -> None:
        super().__init__(sequence, owner, images, max_reuse)
        self.picker = picker
        self.unread: deque[GeneratedToken] = deque()
        self._max_length = len(self.tokens) + max_tokens
        self._is_too_far_ahead = False
        self._clock = 0.0

    @property
    def prefill_end(self) -> int:
        """How many tokens the cache must hold before the next decode step."""
        return len(self.tokens) - 1

    @property
    def is_runnable(self) -> bool:
        """Whether the job could take a step now, and its client is not too far behind."""
        is_paused = self._is_too_far_ahead and bool(self.unread)
        return super().is_runnable and not is_paused

    @property
    def needs_client(self) -> bool:
        """Whether the client has a token to collect, or anything else to do."""
        return bool(self.unread) or super().needs_client

    def finish_prefill(self) -> None:
        """Go on, since the decode steps are still to come."""

    def start_clock(self) -> None:
        """Count the next token's time from now."""
        self._clock = time.perf_counter()

    def draft(self) -> list[int]:
        """Return the tokens that may come next, to be checked in one step."""
        return self.picker.draft(self.tokens, room=self._max_length - len(self.tokens) - 1, owner=self.owner)

    def settings_for_device(self) -> Settings | None:
        """Return what the device needs to pick the next token, or None if the host picks it."""
        return self.picker.settings() if self.picker.device_sampler else None

    def take_token(self, token: int) -> None:
        """Add a token that the device has picked."""
        with self._failing_on_error():
            self._add_token(PickedToken(token))

    def take_logits(self, rows: Array, draft: list[int]) -> None:
        """Pick from the logits of the last token and of a draft after it, for as long as the draft proves right."""
        if self.picker.calls_user_code:
            self.chore = partial(self._pick_tokens, rows, draft)
        else:
            self._pick_tokens(rows, draft)

    @property
    def _is_at_last_token(self) -> bool:
        return len(self.tokens) + 1 == self._max_length

    @contextmanager
    def _failing_on_error(self) -> Iterator[None]:
        """Fail this job if adding a token breaks off halfway. The other jobs of the step go on."""
        try:
            yield
        except Exception as error:
            self.fail(error)
        except BaseException:
            self.fail(InferenceError("the thread that was picking this answer's token was interrupted"))
            raise

    def _pick_tokens(self, rows: Array, draft: list[int]) -> None:
        with self._failing_on_error():
            for logits, drafted_next in zip(rows, [*draft, None], strict=True):
                picked = self.picker.pick(logits, self._is_at_last_token)
                self._add_token(picked)
                if self.is_done or picked.id != drafted_next:
                    break

    def _add_token(self, picked: PickedToken) -> None:
        finish_reason: FinishReason | None = None
        was_forced_to_end = self._is_at_last_token and self.picker.forces_the_end
        if self.picker.accept(picked.id) and not was_forced_to_end:
            finish_reason = "stop"
        elif self._is_at_last_token:
            finish_reason = "length"
        self.tokens.append(picked.id)

        now = time.perf_counter()
        self._is_too_far_ahead = len(self.unread) + 1 >= _MAX_UNREAD_TOKENS
        self.unread.append(GeneratedToken(picked, now - self._clock, finish_reason))
        self._clock = now
        self.is_done = finish_reason is not None
