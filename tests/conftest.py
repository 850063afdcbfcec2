import os

import pytest
from hypothesis import HealthCheck, settings

import support

# Set before any test imports an engine or a client directly.
os.environ.update(
    ORT_DISABLE_TELEMETRY="1",
    OPENVINO_TELEMETRY_OPTOUT="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
    PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK="1",
)
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _shared_cache(tmp_path_factory):
    """One cache for the whole run, so that a hub model is converted once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ULTRA_INFER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ULTRA_INFER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=support.ENGINES)
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def cat(tmp_path_factory):
    """A JPEG file of a real photo."""
    path = tmp_path_factory.mktemp("photos") / "cat.jpg"
    support.photo("chelsea").save(path, quality=92)
    return path
