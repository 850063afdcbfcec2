import logging
import logging.handlers
import os

import pytest
from hypothesis import HealthCheck, settings

import support
from support.decoders import tiny_llama
from ultra_infer.contract import discovery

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


@pytest.fixture(scope="module", autouse=True)
def _no_false_alarms(request):
    """Fails a module in which verifying repaired a backend, unless it has the mark `repairs`."""
    logger = logging.getLogger("ultra_infer.runtime.verifying")
    repairs = logging.handlers.BufferingHandler(capacity=10_000)
    repairs.setLevel(logging.WARNING)
    logger.addHandler(repairs)
    yield
    logger.removeHandler(repairs)
    assert request.node.get_closest_marker("repairs") or not [record.getMessage() for record in repairs.buffer]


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


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A language model's folder."""
    return tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def loopback_only(tmp_path):
    """An environment for other processes. The test fails if one of them tries to reach another machine."""
    (log := tmp_path / "outside.log").touch()
    yield {"PYTHONPATH": str(support.ROOT / "tests" / "fakes" / "loopback_only"), "OUTSIDE_LOG": str(log)}
    assert log.read_text() == ""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes classes of support.plugins into backends, each under its name in lower case."""

    def add(*classes):
        folder = tmp_path / "site" / "plugins-1.dist-info"
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text("Name: plugins\nVersion: 1\n")
        lines = [f"{name.lower()} = support.plugins:{name}" for name in classes]
        (folder / "entry_points.txt").write_text("\n".join(["[ultra_infer.backends]", *lines]))
        monkeypatch.syspath_prepend(folder.parent)
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(folder.parent), str(support.ROOT / "tests")]))
        discovery.rescan()
        return classes[0].lower()

    yield add
    discovery.rescan()
