"""The test that holds a model family to transformers, on a tiny checkpoint with random weights.

PyTorch, transformers and pytest are imported only when they are needed, since an install may lack them.
"""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from PIL import Image

from ultra_infer import nn
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.deploy.loading import load
from ultra_infer.generation.config import GenerationConfig
from ultra_infer.ir.tensor import Array
from ultra_infer.models.families import installed_families
from ultra_infer.runtime.selection import candidates

_PROMPT_TOKENS = 12
_STEPS = 12
"""How many tokens follow the prompt one at a time. A config's sliding window must be shorter than both together."""
_VECTOR_NOISE = 0.3
_PICTURE_SHAPE = (40, 56, 3)


def family_tests(
    architecture: str,
    configs: Mapping[str, Mapping[str, Any]],
    *,
    inputs: Mapping[str, Array] | None = None,
    image_inputs: Callable[[Array], Mapping[str, Array]] | None = None,
    edit: Callable[[Path], object] | None = None,
    tolerance: float = 1e-4,
) -> Callable[..., None]:
    """Return one pytest test for each config: `test_olmo2 = family_tests("Olmo2ForCausalLM", {"plain": {...}})`.

    A test makes the class `architecture` of transformers with that config and random weights, saves it, and loads it
    with `ultra_infer.load` on each backend that automatic selection considers for the CPU.

    Args:
        architecture: The name of the model's class in transformers.
        configs: The arguments of its config class, by a name for each test. Keep the sizes small.
        inputs: The graph's inputs by name. Each of its outputs is compared with that of the same name in transformers.
            Leave it out for a language model, whose logits are compared for a prompt and then at each cached step.
        image_inputs: For a language model that also sees. It gets the `pixel_values` of a picture's one tile, and
            returns the inputs in which transformers takes them.
        edit: A function that changes the saved folder before it is loaded, such as by adding a preprocessor's config.
        tolerance: The largest difference allowed, as a share of the output's largest value.
    """
    import pytest

    def test_family(config: Mapping[str, Any], tmp_path: Path, monkeypatch: Any) -> None:
        _check_installed(architecture)
        # With a cache of its own, a test never sees a graph that an earlier state of the family's code wrote.
        monkeypatch.setenv("ULTRA_INFER_CACHE", str(tmp_path / "cache"))
        folder = tmp_path / "checkpoint"
        reference = _random_model(architecture, config)
        reference.save_pretrained(folder)
        if inputs is None:
            _save_tokenizer(folder, reference.config.get_text_config().vocab_size)
        if edit:
            edit(folder)
        for candidate in candidates(RuntimeOption(device="cpu")):
            comparison = _Comparison(reference, folder, candidate.name, tolerance)
            if inputs is not None:
                comparison.check_outputs(inputs)
                continue
            comparison.check_text()
            if image_inputs:
                comparison.check_picture(image_inputs)

    parametrize = pytest.mark.parametrize("config", list(configs.values()), ids=list(configs))
    return parametrize(test_family)  # type: ignore[no-any-return]


def _check_installed(architecture: str) -> None:
    """Fail if no family builds the architecture. The exporter might load it instead, and the test prove nothing."""
    index = installed_families()
    if index.builder_of(architecture) is None:
        raise AssertionError("\n".join([f"no installed model family builds {architecture}", *index.failures]))


def _random_model(architecture: str, config: Mapping[str, Any]) -> Any:
    """Return a model of transformers in which every weight matters to the result."""
    import torch
    import transformers

    torch.manual_seed(0)
    model_class = getattr(transformers, architecture)
    model = model_class(model_class.config_class(**config)).eval()
    for tensor in model.state_dict().values():
        if not tensor.is_floating_point():
            continue
        if tensor.ndim <= 1:
            # Biases and means start at zero, and norm weights and variances at one, which would hide a mistake.
            tensor += torch.empty_like(tensor).uniform_(-_VECTOR_NOISE, _VECTOR_NOISE)
        else:
            # This keeps the scale from layer to layer. The usual start is so small that attention is almost uniform.
            inputs_per_output = math.prod(tensor.shape[1:])
            tensor.normal_(std=inputs_per_output**-0.5)
    return model


def _save_tokenizer(folder: Path, vocabulary: int) -> None:
    """Save a tokenizer whose words are the numbers of their tokens, since a language model cannot load without one."""
    words = {str(token): token for token in range(vocabulary)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))


class _Comparison:
    """A model of transformers, and the checks that its saved checkpoint must pass on one backend."""

    def __init__(self, reference: Any, folder: Path, backend: str, tolerance: float) -> None:
        self._reference = reference
        self._folder = folder
        self._backend = backend
        self._tolerance = tolerance

    def check_outputs(self, inputs: Mapping[str, Array]) -> None:
        """Compare each output of a model that is one graph."""
        expected = self._run_reference(inputs)
        with self._load(task="tensor") as model:
            for name, output in model.predict(inputs).items():
                self._compare(f"the output {name!r}", output, expected[name].numpy())

    def check_text(self) -> None:
        """Compare a language model's logits for a whole text, and then for its end token by token."""
        vocabulary = self._reference.config.get_text_config().vocab_size
        tokens = np.random.default_rng(0).integers(vocabulary, size=_PROMPT_TOKENS + _STEPS).tolist()
        if self._reference.config.is_encoder_decoder:
            self._check_answer_to_source(tokens[:_PROMPT_TOKENS], tokens[_PROMPT_TOKENS:], vocabulary)
            return
        expected = self._reference_logits({"input_ids": np.array([tokens])})
        with self._load() as model:
            self._compare("the logits of a text", model.logits(tokens), expected)
            steps = _logits_at_each_step(model, tokens[:_PROMPT_TOKENS], tokens[_PROMPT_TOKENS:], vocabulary)
        # The logits that choose a token are those of the position before it.
        self._compare("the logits of the steps through the cache", steps, expected[_PROMPT_TOKENS - 1 : -1])

    def check_picture(self, image_inputs: Callable[[Array], Mapping[str, Array]]) -> None:
        """Compare the logits for a prompt that has a picture of one tile between two texts."""
        picture = Image.fromarray(np.random.default_rng(0).integers(256, size=_PICTURE_SHAPE, dtype=np.uint8))
        prompt = ["5 6 7", picture, "8 9"]
        with self._load(options={"image_splitting": False}) as model:
            graph_inputs = model.graph_inputs(prompt)
            logits = model.raw_outputs(prompt)[0]
        token_ids = graph_inputs[nn.DECODER]["input_ids"]
        token_ids = np.where(token_ids < 0, self._reference.config.image_token_id, token_ids)
        pixels = graph_inputs[nn.VISION]["pixel_values"]
        expected = self._reference_logits({"input_ids": token_ids, **image_inputs(pixels)})
        self._compare("the logits of a prompt with a picture", logits, expected)

    def _check_answer_to_source(self, source: list[int], answer: list[int], vocabulary: int) -> None:
        """Compare an encoder-decoder's logits for a whole answer, and then token by token."""
        start = self._reference.generation_config.decoder_start_token_id
        inputs = {"input_ids": np.array([source]), "decoder_input_ids": np.array([[start, *answer]])}
        expected = self._reference_logits(inputs)
        prompt = " ".join(map(str, source))
        with self._load() as model:
            self._compare("the logits of an answer", model.logits_after(prompt, answer), expected)
            steps = _logits_at_each_step(model, source, answer, vocabulary)
        self._compare("the logits of the steps through the cache", steps, expected[:-1])

    def _load(self, **settings: Any) -> Any:
        return load(self._folder, backend=self._backend, precision="fp32", **settings)

    def _run_reference(self, inputs: Mapping[str, Array]) -> Any:
        import torch

        with torch.no_grad():
            return self._reference(**{name: torch.tensor(array) for name, array in inputs.items()})

    def _reference_logits(self, inputs: Mapping[str, Array]) -> Array:
        """Return the logits of transformers for one sequence, [tokens, vocabulary]."""
        return np.asarray(self._run_reference(inputs).logits[0])

    def _compare(self, what: str, actual: Array, expected: Array) -> None:
        np.testing.assert_allclose(
            actual,
            expected,
            rtol=0,
            atol=self._tolerance * float(np.abs(expected).max()),
            equal_nan=False,
            err_msg=f"{what} on {self._backend}, against transformers",
        )


def _logits_at_each_step(model: Any, prompt: list[int], continuation: list[int], vocabulary: int) -> Array:
    """Make the model generate `continuation` after `prompt`, and return the logits that it had for each token."""
    steps: list[Array] = []

    def record_and_force(token_ids: Array, logits: Array) -> int:
        row = np.full(vocabulary, np.nan, np.float32)
        row[token_ids] = logits
        steps.append(row)
        return continuation[len(steps) - 1]

    # With these settings the sampler is shown every token, and its logit unchanged.
    config = GenerationConfig(
        sampler=record_and_force,
        max_new_tokens=len(continuation),
        ignore_eos=True,
        top_k=0,
        top_p=1,
        min_p=0,
        repetition_penalty=1,
    )
    model.stream_continuation([prompt], config).finish()
    return np.stack(steps)
