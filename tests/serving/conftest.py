import pytest

import support
from support import pictures
from support.servers import LOOK_UP, deployment, serving

ECHO = """g (float16[n, 2] half, string[n] text, bool[n] flag, int64[n] big) =>
    (float16[n, 2] half2, string[n] text2, bool[n] flag2, int64[n] big2)
    { half2 = Identity(half) text2 = Identity(text) flag2 = Not(flag) big2 = Neg(big) }"""


@pytest.fixture(scope="package")
def configs(tmp_path_factory, tiny):
    folder, small = tmp_path_factory.mktemp("served"), {"max_body_bytes": 10_000, "max_tensor_bytes": 4000}
    steps = [{"resize": {"size": [8, 8]}}, {"normalize": {}}]
    settings = {
        "double": {"model": support.DOUBLE, "serve": small},
        "echo": {"model": ECHO},
        "table": {"model": LOOK_UP, "batch_size": 8, "serve": {"max_wait_ms": 200}},
        "colours": {"model": pictures.BY_COLOUR, "task": "segment", "preprocess": steps},
        "tiny": {"model": tiny, "precision": "fp32", "options": {"max_new_tokens": 8}},
        "words": {"model": pictures.MINILM},
    }
    return {name: deployment(folder, name, **values) for name, values in settings.items()}


@pytest.fixture(scope="package")
def server(configs):
    with serving(*configs.values()) as running:
        yield running
