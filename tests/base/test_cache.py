"""The cache builds each entry once, notices damage, and stays within its limit."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import support
import ultra_infer as ui
from ultra_infer.base import cache_folder

pytestmark = pytest.mark.usefixtures("empty_cache")


def builder_of(data, builds=None):
    """Return a slow build function that writes `data`, and appends each folder that it fills to `builds`."""

    def build(folder):
        time.sleep(0.05)
        (folder / "data").write_bytes(data)
        if builds is not None:
            builds.append(folder)

    return build


def test_an_entry_is_built_once_however_many_ask():
    builds = []
    with ThreadPoolExecutor(4) as pool:
        folders = set(pool.map(lambda _: ui.Cache().folder("kind", "key", builder_of(b"abc", builds)), range(4)))
    assert (len(builds), [(folder / "data").read_bytes() for folder in folders]) == (1, [b"abc"])


@pytest.mark.parametrize("damage", [b"", b"abX"])
def test_a_damaged_entry_is_built_again(damage):
    (ui.Cache().folder("kind", "key", builder_of(b"abc")) / "data").write_bytes(damage)
    assert (ui.Cache().folder("kind", "key", builder_of(b"abc")) / "data").read_bytes() == b"abc"


def test_a_failed_build_leaves_nothing(empty_cache):
    def write_and_fail(folder):
        builder_of(b"a")(folder)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        ui.Cache().folder("kind", "key", write_and_fail)
    assert not list(empty_cache.rglob("data"))


def test_the_least_recently_used_entry_goes_first(monkeypatch):
    monkeypatch.setenv("ULTRA_INFER_CACHE_LIMIT", str(25_000 / 1e9))
    for key in "abac":
        ui.Cache().folder("kind", key, builder_of(bytes(10_000)), key)
        time.sleep(0.02)
    assert [entry.label for entry in ui.Cache().entries()] == ["c", "a"]


def test_clearing_removes_only_entries(empty_cache):
    ui.Cache().folder("kind", "key", builder_of(b"abc"))
    (empty_cache / "mine.txt").write_text("keep")
    ui.Cache().clear()
    assert (ui.Cache().entries(), (empty_cache / "mine.txt").read_text()) == ([], "keep")


def test_without_rebuilding_a_missing_entry_is_an_error():
    with pytest.raises(ui.ModelError, match="ultra-infer prepare"):
        ui.Cache(rebuild=False).folder("kind", "key", builder_of(b""))


def test_a_large_file_is_hashed_again_only_after_it_changes(tmp_path, monkeypatch):
    path = tmp_path / "weights"
    hashed = []
    real_file_sha256 = cache_folder.file_sha256

    def record_and_hash(file):
        hashed.append(file)
        return real_file_sha256(file)

    monkeypatch.setattr(cache_folder, "file_sha256", record_and_hash)
    path.write_bytes(bytes(2**21))
    before = path.stat()
    # A digest is remembered only once the file system's clock has moved on, which may take two seconds.
    time.sleep(0.05 if before.st_ctime_ns % 10**9 else 2.1)
    first = ui.Cache().digest(path)
    assert (ui.Cache().digest(path), hashed.count(path)) == (first, 1)
    path.write_bytes(b"x" * 2**21)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ui.Cache().digest(path) != first


def test_the_files_of_an_open_model_stay_until_it_is_closed(tiny, monkeypatch):
    def models():
        return [entry for entry in ui.Cache().entries() if entry.kind == "models"]

    monkeypatch.setenv("ULTRA_INFER_CACHE_LIMIT", "0")
    with ui.load(tiny, backend="ort", options={"max_new_tokens": 2}) as task:
        assert models()
        ui.Cache().folder("kind", "other", builder_of(bytes(10_000)))
        assert "in use" in support.cli("cache", "clear").stderr
        assert models() and task.predict("Hi").tokens
    ui.Cache().folder("kind", "another", builder_of(bytes(10_000)))
    assert not models()
