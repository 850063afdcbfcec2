"""Speculation: choosing the draft that a decoder checks in its next step, and how long that should be.

A draft's tokens come from repeats in the text, or from a draft model. Its length is the one that promises the most
tokens for the time, given how often such guesses have been right and what a step of each length has cost.
"""

import logging
from collections.abc import Sequence

from ultra_infer.base.errors import UltraInferError
from ultra_infer.generation import draft_model, prompt_lookup
from ultra_infer.generation.draft_model import DraftModel
from ultra_infer.generation.guesses import Guess, HitRates
from ultra_infer.generation.prefix_cache import CacheOwner
from ultra_infer.generation.prompt_lookup import PromptLookup
from ultra_infer.generation.sampling import Sampler
from ultra_infer.generation.step_costs import StepCosts

logger = logging.getLogger(__name__)

DEFAULT_DRAFT_LENGTH = 15

_MOST_DRAFTS_IN_A_ROW = 48
"""Costs are multiples of a plain step, which gets slower as the text grows. So one is measured now and then."""
_PRIOR_CHANCE_OF_A_MODEL = 0.7
_FADING_WHILE_IDLE = 0.02
"""A draft model that has stopped paying is tried again as its record fades."""


class Drafter:
    """Drafts for one answer."""

    def __init__(self, max_length: int, costs: StepCosts, model: DraftModel | None) -> None:
        self._max_length = max_length
        self._costs = costs
        self._lookup = PromptLookup()
        self._lookup_rates = HitRates(prompt_lookup.PRIOR_CHANCES)
        self._model = model
        self._model_rates = HitRates(draft_model.PRIOR_CHANCES)
        self._overall_model_rate = HitRates([_PRIOR_CHANCE_OF_A_MODEL])

        self._guessed_after = 0
        """The length of the text at the last call, whose guesses are these."""
        self._lookup_guesses: list[Guess] = []
        self._model_guesses: list[Guess] = []
        self._drafts_in_a_row = _MOST_DRAFTS_IN_A_ROW  # So the first token never waits for a draft.

    def draft(self, tokens: Sequence[int], room: int, owner: CacheOwner, sampler: Sampler) -> list[int]:
        """Return at most `room` tokens that may follow `tokens`. The list is empty if a plain step promises more."""
        self._learn_from(tokens)
        if self._drafts_in_a_row == _MOST_DRAFTS_IN_A_ROW:
            self._drafts_in_a_row = 0
            return []

        longest = min(self._max_length, room)
        self._lookup_guesses = self._lookup.guess(tokens, longest)
        guesses = self._lookup_guesses
        costs = self._costs.up_to(longest if self._model else len(guesses))
        length, speed = _best_length(_chances(guesses, self._lookup_rates), costs)

        if self._model and self._best_speed_with_more_guesses([], costs) > speed:
            self._ask_model(self._model, tokens, owner, sampler, costs)
            model_length, model_speed = _best_length(_chances(self._model_guesses, self._model_rates), costs)
            if model_speed > speed:
                guesses, length = self._model_guesses, model_length
        elif length == 0:
            self._model_rates.fade(_FADING_WHILE_IDLE)
            self._overall_model_rate.fade(_FADING_WHILE_IDLE)

        self._drafts_in_a_row = self._drafts_in_a_row + 1 if length else 0
        return [guess.token for guess in guesses[:length]]

    def _learn_from(self, tokens: Sequence[int]) -> None:
        """Score the last call's guesses, also those that were in no draft."""
        new_tokens = tokens[self._guessed_after :]
        self._lookup_rates.learn(self._lookup_guesses, new_tokens)
        self._model_rates.learn(self._model_guesses, new_tokens)
        self._overall_model_rate.learn([Guess(guess.token, 0) for guess in self._model_guesses], new_tokens)
        self._guessed_after = len(tokens)
        self._lookup_guesses = []
        self._model_guesses = []

    def _ask_model(
        self, model: DraftModel, tokens: Sequence[int], owner: CacheOwner, sampler: Sampler, costs: Sequence[float]
    ) -> None:
        """Collect the draft model's guesses for as long as another promises a faster step."""
        try:
            for guess in model.guess(owner, tokens, sampler.clone()):
                self._model_guesses.append(guess)
                chances = _chances(self._model_guesses, self._model_rates)
                spent = len(chances) * self._cost_of_a_guess()
                _, speed = _best_length(chances, [cost + spent for cost in costs])
                if self._best_speed_with_more_guesses(chances, costs) <= speed:
                    return
        except UltraInferError as error:  # The text may be longer than the draft model's context.
            logger.info("This answer goes on without the draft model, which has failed: %s", error)
            self._model = None

    def _best_speed_with_more_guesses(self, chances: Sequence[float], costs: Sequence[float]) -> float:
        """Return the best speed with more of the draft model's guesses than those that have these chances."""
        still_possible = len(costs) - 1 - len(chances)
        expected = _expected_tokens([*chances, *[self._overall_model_rate.chance(0)] * still_possible])
        cost_of_a_guess = self._cost_of_a_guess()
        longer = range(len(chances) + 1, len(costs))
        return max((expected[length] / (costs[length] + length * cost_of_a_guess) for length in longer), default=0.0)

    def _cost_of_a_guess(self) -> float:
        return self._costs.in_steps(self._model.seconds_per_guess) if self._model else 0.0


def _chances(guesses: Sequence[Guess], rates: HitRates) -> list[float]:
    return [rates.chance(guess.kind) for guess in guesses]


def _expected_tokens(chances: Sequence[float]) -> list[float]:
    """Return how many tokens a step gives on average, with a draft of each length from 0 on."""
    expected = [1.0]
    all_are_right = 1.0
    for chance in chances:
        all_are_right *= chance
        expected.append(expected[-1] + all_are_right)
    return expected


def _best_length(chances: Sequence[float], costs: Sequence[float]) -> tuple[int, float]:
    """Return the length of draft that gives the most tokens for its cost, and that speed. Plain decoding has 1."""
    speeds = [tokens / cost for tokens, cost in zip(_expected_tokens(chances), costs, strict=False)]
    return speeds.index(max(speeds)), max(speeds)
