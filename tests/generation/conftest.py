import pytest

import support
import ultra_infer as ui


@pytest.fixture(scope="module", params=support.ENGINES)
def model(request, tiny):
    with ui.load(
        tiny, backend=request.param, precision="fp32", options={"temperature": 0, "max_new_tokens": 8}
    ) as task:
        yield task


@pytest.fixture(scope="session")
def smollm():
    with ui.load(support.SMOLLM, options={"temperature": 0, "max_new_tokens": 60}) as task:
        yield task
