import json
import signal
import subprocess

import httpx
import numpy as np
import pytest

import support
from support import servers
from support.pictures import red_finder
from support.videos import SIZE, box_at, drawn_pdf, moving_box, network_camera, read_video, write_pages, write_video

NAMES = {"names": "{0: 'nut', 1: 'bolt', 2: 'gear'}", "imgsz": "[640, 640]", "task": "detect"}


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    return servers.deployment(
        folder,
        "finder",
        model=red_finder(folder / "m.onnx", "yolov8", NAMES),
        backend="ort",
        serve={"max_pages": 3, "max_document_pixels": 10**6},
    )


def lines_of(text):
    return [json.loads(line) for line in text.splitlines()]


def test_a_video_is_drawn_on_upright_and_at_its_own_times(detector, tmp_path):
    clip = write_video(tmp_path / "clip.mp4", moving_box(4), [0, 40, 300, 340], rotation=90)
    done = support.cli("run", detector, clip, "--output", tmp_path / "out.mp4", "--json", "--option", "track=true")
    assert done.returncode == 0, done.stderr
    lines = lines_of(done.stdout)
    assert [(line["frame"], line["time"], line["track_ids"]) for line in lines] == [
        (0, 0, [1]),
        (1, 0.04, [1]),
        (2, 0.3, [1]),
        (3, 0.34, [1]),
    ]

    times, pictures = zip(*read_video(tmp_path / "out.mp4"), strict=True)
    assert times == pytest.approx([0, 0.04, 0.3, 0.34])
    assert pictures[0].shape == (*SIZE, 3)
    x1, _, x2, y2 = map(round, lines[0]["boxes"][0])
    assert pictures[0][y2 - 2 : y2 + 2, (x1 + x2) // 2, 2].max() > 120  # Only the outline has any blue.


def test_skipped_frames_go_to_json_lines_and_a_broken_video_fails_alone(detector, tmp_path):
    clip = write_video(tmp_path / "clip.mp4", moving_box())
    assert support.cli("run", detector, clip, "--output", tmp_path / "out.jsonl", "--every", 5).returncode == 0
    lines = lines_of((tmp_path / "out.jsonl").read_text())
    assert [line["frame"] for line in lines] == [0, 5, 10]
    np.testing.assert_allclose([line["boxes"][0] for line in lines], [box_at(n) for n in (0, 5, 10)], atol=1.5)

    (tmp_path / "broken.mp4").write_bytes(b"not a video")
    moving_box(1)[0].save(tmp_path / "photo.png")
    done = support.cli(
        "run", detector, tmp_path / "broken.mp4", clip, tmp_path / "photo.png", "--output", tmp_path / "all"
    )
    assert done.returncode == 2 and "broken.mp4 as a video" in done.stderr
    assert sorted(path.name for path in (tmp_path / "all").iterdir()) == ["clip.mp4", "photo.png"]
    assert "would overwrite the input" in support.cli("run", detector, clip, "--output", tmp_path).stderr


def test_ctrl_c_finishes_the_recording_of_a_live_source(detector, tmp_path):
    with network_camera() as (url, _):
        arguments = ("run", detector, url, "--json", "--output", tmp_path / "out.mp4")
        with servers.start(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            printed = "".join(process.stdout.readline() for _ in range(5))
            process.send_signal(signal.SIGINT)
            printed += process.stdout.read()
            errors = process.stderr.read()
    assert process.returncode == 0, errors
    assert len(read_video(tmp_path / "out.mp4")) == len(lines_of(printed)) >= 5
    assert "secret" not in printed + errors


def test_run_takes_each_page(detector, tmp_path):
    done = support.cli(
        "run", detector, write_pages(tmp_path / "a.tif", moving_box(2)), "--json", "--output", tmp_path / "out"
    )
    lines = lines_of(done.stdout)
    assert [line["page"] for line in lines] == [1, 2]
    np.testing.assert_allclose([line["boxes"][0] for line in lines], [box_at(0), box_at(1)], atol=1)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a-page-1.png", "a-page-2.png"]


def test_a_batch_job_has_a_row_for_each_page_and_resumes_within_a_document(detector, tmp_path):
    (folder := tmp_path / "in").mkdir()
    write_pages(folder / "a.PDF", moving_box(11))
    write_pages(folder / "b.tif", moving_box(1))
    (folder / "c.pdf").write_bytes(b"%PDF-1.4 and no more")
    output = tmp_path / "out.jsonl"
    arguments = ("batch", detector, folder, "--output", output)
    assert support.cli(*arguments).returncode == 0
    output.write_text("".join(output.read_text().splitlines(keepends=True)[:4]))
    done = support.cli(
        *arguments, "--also", f"yolo={tmp_path / 'labels'}", "--also", f"coco91={tmp_path / 'coco.json'}"
    )
    assert "This run added 9" in done.stderr

    *pages, tiff, broken = lines_of(output.read_text())
    assert [(row["key"], row["input"]) for row in pages] == [
        (f"a.PDF#page={n}", {"file": "a.PDF", "page": n}) for n in range(1, 12)
    ]
    np.testing.assert_allclose([row["result"]["boxes"][0] for row in pages], [box_at(n) for n in range(11)], atol=1.5)
    assert tiff["key"] == "b.tif" and "damaged" in broken["error"]
    expected = [1, 50 / 320, 80 / 180, 60 / 320, 80 / 180]
    for name in ("a-page-1.txt", "b.txt"):
        assert np.loadtxt(tmp_path / "labels" / name).tolist() == pytest.approx(expected, abs=0.01)
    entry = json.loads((tmp_path / "coco.json").read_text())[-1]
    assert entry == {"image_id": "b", "category_id": 2, "bbox": pytest.approx([20, 40, 60, 80], abs=1), "score": 0.9}


def test_label_files_stay_in_their_folder_and_never_share_a_name(detector, tmp_path):
    moving_box(1)[0].save(tmp_path / "a.png")
    also = ("--also", f"yolo={tmp_path / 'labels'}")
    (rows := tmp_path / "rows.csv").write_text("key,file\n../../up,a.png\n")
    assert support.cli("batch", detector, rows, "--output", tmp_path / "1.jsonl", *also).returncode == 0
    assert [path.name for path in (tmp_path / "labels").iterdir()] == ["up.txt"]
    moving_box(1)[0].save(tmp_path / "a.jpg")
    assert (
        "would both get the file a.txt"
        in support.cli("batch", detector, tmp_path, "--output", tmp_path / "2.jsonl", *also).stderr
    )
    assert (
        "Did you mean 'coco'"
        in support.cli("batch", detector, rows, "--output", tmp_path / "3.jsonl", "--also", "coc=x").stderr
    )


def test_the_server_takes_documents_within_its_limits_and_options_for_one_request(detector, tmp_path):
    def post(content, **query) -> httpx.Response:
        return server.http.post("/v1/models/finder/predict", content=content, params=query)

    picture = write_pages(tmp_path / "one.tif", moving_box(1)).read_bytes()
    with servers.serving(detector) as server:
        for name in ("a.pdf", "a.tif"):
            pages = post(write_pages(tmp_path / name, moving_box(3)).read_bytes()).json()["pages"]
            assert [page["page"] for page in pages] == [1, 2, 3]
            np.testing.assert_allclose([page["boxes"][0] for page in pages], [box_at(n) for n in range(3)], atol=1.5)
            refusal = post(write_pages(tmp_path / name, moving_box(4)).read_bytes())
            assert refusal.status_code == 400 and "limit" in refusal.text
        assert "the limit is 1,000,000" in post(drawn_pdf([""], size=(595, 842))).text

        assert post(picture, score_threshold=0.95).json()["boxes"] == []
        assert post(picture, classes="nut,2").json()["boxes"] == []
        assert post(picture, classes="BOLT").json()["labels"] == post(picture).json()["labels"] == ["bolt"]
        for query in (
            {"score_threshold": 7},
            {"layout": "detr"},
            {"treshold": 1},
            {"classes": "cat"},
            {"tile_size": "x"},
        ):
            assert post(picture, **query).status_code == 400
