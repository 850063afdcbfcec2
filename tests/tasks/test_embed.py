import numpy as np
import pytest

import ultra_infer as ui
from support.pictures import MINILM

TEXTS = ["A cat.", "", "Ünïcode, 中文 and 🙂", "The river floods the lower town every spring. " * 60, "Two short words"]
ORIGINAL = "sentence-transformers/all-MiniLM-L6-v2"


def test_in_a_batch_each_text_is_as_if_alone_and_only_a_bad_one_fails(engine):
    with ui.load(MINILM, backend=engine) as task:
        *vectors, bad = task.batch_predict([*TEXTS, 7], errors="return")
        np.testing.assert_allclose(vectors, [task.predict(text) for text in TEXTS], atol=1e-5)
        assert isinstance(bad, ui.InputError) and task.count_tokens(TEXTS[3]) == 256


@pytest.mark.live
@pytest.mark.parametrize("source", [MINILM, ORIGINAL])
def test_the_vectors_are_those_of_sentence_transformers(engine, source):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(ORIGINAL).encode(TEXTS)
    with ui.load(source, backend=engine) as task:
        assert (np.array(task.batch_predict(TEXTS)) * expected).sum(1) == pytest.approx(1, abs=1e-4)
