import numpy as np
import pytest
import tokenizers

import ultra_infer as ui
from support import TAGGER
from ultra_infer.tasks.tag.entities import find_entities, tokens_of

SENTENCE = "🙂 cafe\u0301:  Zoë Müller\r\nleft Hugging Face in New York for the Bundesbank in Frankfurt. "


def spans(result):
    return [(entity.label, entity.start, entity.end) for entity in result.entities]


@pytest.fixture(scope="module")
def model():
    with ui.load(TAGGER, precision="int8", options={"max_length": 48}) as task:
        yield task


def test_offsets_index_the_users_own_text(model):
    result = model.predict(SENTENCE)
    assert all(SENTENCE[entity.start : entity.end] == entity.text for entity in result.entities)
    assert [entity.text for entity in result.entities[:2]] == ["Zoë Müller", "Hugging Face"]
    assert model.predict("").entities == model.predict(" \n").entities == []


def test_a_long_text_has_each_entity_once_and_whole(model):
    text = "".join(f"{'And so ' * (index % 5)}Angela Merkel flew to New York City today. " for index in range(40))
    found = [(entity.label, entity.text) for entity in model.predict(text).entities]
    assert found == [("PER", "Angela Merkel"), ("LOC", "New York City")] * 40
    with pytest.raises(ui.InputError, match="the limit is"):
        model.predict("a" * (2**21 + 1))


def test_other_schemes_and_a_tokenizer_that_splits_only_at_spaces():
    pieces = ["<unk>", "▁Pa", "ris", ",", "▁Rom", "▁Neu", "▁Ulm", "▁", "去", "北京"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    text = "Paris, Rom Neu Ulm 去北京"
    labels = ["O", "S-LOC", "B-LOC", "E-LOC"]
    scores = np.eye(4)[[1, 0, 0, 1, 2, 3, 0, 0, 1]]
    entities = find_entities(text, tokens_of(text, tokenizer.encode(text)), scores, labels, "first")
    assert [entity.text for entity in entities] == ["Paris", "Rom", "Neu Ulm", "北京"]


@pytest.mark.live
def test_the_entities_are_those_of_transformers(engine):
    import transformers

    reference = transformers.pipeline("token-classification", TAGGER)
    text = SENTENCE + "Wolfgang Przybylski of Xylotech GmbH speaks Kurdish in 北京."
    for aggregation in ("first", "simple") if engine == "ort" else ("max", "average"):
        expected = reference(text, aggregation_strategy=aggregation)
        with ui.load(TAGGER, backend=engine, options={"aggregation": aggregation}) as task:
            result = task.predict(text)
        assert spans(result) == [(one["entity_group"], one["start"], one["end"]) for one in expected]
        assert [one.score for one in result.entities] == pytest.approx([one["score"] for one in expected], abs=1e-4)
