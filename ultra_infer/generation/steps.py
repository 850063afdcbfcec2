"""The two kinds of step that the scheduler runs on a decoder: a chunk of one prompt, and a token for several jobs."""

import time
from collections.abc import Sequence

import numpy as np

from ultra_infer.contract.buffer import Buffer
from ultra_infer.generation.decoder_signature import LOGITS, PREFILL_CHUNK, DecoderSignature
from ultra_infer.generation.device_sampler import DeviceSampler, Settings
from ultra_infer.generation.generation_job import GenerationJob
from ultra_infer.generation.jobs import Job
from ultra_infer.generation.prefix_cache import PrefixEntry
from ultra_infer.generation.step_costs import StepCosts
from ultra_infer.ir.tensor import Array
from ultra_infer.runtime.checked_state import CheckedState


class DecoderSteps:
    """Feeds the tokens of jobs to the slots of their cache entries, and hands the jobs what comes out."""

    def __init__(self, state: CheckedState, signature: DecoderSignature, costs: StepCosts) -> None:
        self._costs = costs
        self._state = state
        self._signature = signature

    def prefill(self, job: Job, entry: PrefixEntry, most_tokens: int) -> None:
        """Read the job's next tokens into its cache."""
        start = len(entry.tokens)
        end = min(start + most_tokens, job.prefill_end)
        logits_from = job.logits_from
        if logits_from is None or logits_from >= end:
            chunk = job.tokens[start:end]
            self._state.step(self._inputs(job, chunk, start, first_logit=len(chunk) - 1), [entry.slot], [])
            entry.tokens += chunk
            return

        end = min(end, logits_from + PREFILL_CHUNK)
        chunk = job.tokens[start:end]
        inputs = self._inputs(job, chunk, start, first_logit=logits_from - start)
        (logits,) = self._state.step(inputs, [entry.slot], [LOGITS])
        entry.tokens += chunk
        job.add_logits(logits[0, logits_from - end :])

    def check_draft(self, job: GenerationJob, entry: PrefixEntry, draft: list[int]) -> None:
        """Feed the job's last token with a draft after it, which gives the job as many tokens as were guessed right."""
        start = len(entry.tokens)
        fed = [job.tokens[-1], *draft]
        began = time.perf_counter()
        (logits,) = self._state.step(self._inputs(job, fed, start, first_logit=0), [entry.slot], [LOGITS])
        self._costs.record(len(draft), time.perf_counter() - began)
        entry.tokens += fed
        job.take_logits(logits[0], draft)

    def decode(self, jobs: Sequence[GenerationJob], entries: Sequence[PrefixEntry]) -> None:
        """Feed the last token of each job, as the rows of one step, and give each job its next.

        If this raises, no job has got anything.
        """
        began = time.perf_counter()
        rows = [self._inputs(job, job.tokens[-1:], job.prefill_end, first_logit=0) for job in jobs]
        inputs = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
        slots = [entry.slot for entry in entries]

        sampler = next((job.picker.device_sampler for job in jobs if job.picker.device_sampler), None)
        outcomes: dict[int, int | Array] = {}
        if sampler is None:
            (logits,) = self._state.step(inputs, slots, [LOGITS])
            outcomes.update(zip(slots, logits, strict=True))
            if len(jobs) == 1:
                self._costs.record(0, time.perf_counter() - began)
        else:
            settings = {slot: job.settings_for_device() for slot, job in zip(slots, jobs, strict=True)}
            for logits_on_device, slots_of_rows in self._state.step_on_device(inputs, slots, LOGITS):
                outcomes.update(_sample_on_device(sampler, logits_on_device, slots_of_rows, settings))

        for job, entry in zip(jobs, entries, strict=True):
            entry.tokens.append(job.tokens[-1])
            outcome = outcomes[entry.slot]
            if isinstance(outcome, int):
                job.take_token(outcome)
            else:
                job.take_logits(outcome, draft=[])

    def _inputs(self, job: Job, tokens: Sequence[int], past: int, first_logit: int) -> dict[str, Array]:
        return self._signature.step_inputs(tokens, past, first_logit, job.image_rows(tokens))


def _sample_on_device(
    sampler: DeviceSampler, logits: Buffer, slots_of_rows: Sequence[int | None], settings: dict[int, Settings | None]
) -> dict[int, int | Array]:
    """Return each slot's token, or else its logits. Those come to the host only if some slot gets no token."""
    tokens = sampler.pick(logits, [None if slot is None else settings[slot] for slot in slots_of_rows])
    outcomes: dict[int, int | Array] = {}
    host_logits = None
    for row, (slot, token) in enumerate(zip(slots_of_rows, tokens, strict=True)):
        if slot is None:
            continue
        if token is not None:
            outcomes[slot] = token
            continue
        if host_logits is None:
            host_logits = logits.read()
        outcomes[slot] = host_logits[row]
    return outcomes
