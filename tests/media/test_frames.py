import threading
import time

import numpy as np
import pytest
from PIL import Image

import ultra_infer as ui
from support.pictures import planted
from support.videos import (
    SIZE,
    box_at,
    drawn_pdf,
    moving_box,
    network_camera,
    read_video,
    red_box_in,
    write_pages,
    write_video,
)
from ultra_infer.media.image import read_image, read_size
from ultra_infer.media.video_writer import VideoWriter

RED_SQUARE = "1 0 0 rg 36 36 18 18 re f"
"""Half an inch from the left and from the bottom, and a quarter of an inch wide."""


@pytest.mark.parametrize(
    ("name", "codec"), [("a.MP4", "libx264"), ("a.ts", "libx264"), ("a.webm", "libvpx-vp9"), ("a.mkv", "mpeg4")]
)
def test_a_video_gives_its_frames_with_their_numbers_and_times(tmp_path, name, codec):
    path = write_video(tmp_path / name, moving_box(), codec=codec)
    for source in (path, str(path), path.read_bytes()):
        frames = list(ui.frames(source))
        assert [frame.info for frame in frames] == [{"frame": n, "time": pytest.approx(n / 25)} for n in range(12)]
        np.testing.assert_allclose([red_box_in(frame) for frame in frames], [box_at(n) for n in range(12)], atol=1)


def test_a_variable_rate_is_kept_and_frames_can_be_skipped(tmp_path):
    path = write_video(tmp_path / "a.mp4", moving_box(7), [500, 540, 560, 900, 910, 1500, 3000])
    assert [frame.info for frame in ui.frames(path, every=3)] == [
        {"frame": 0, "time": 0},
        {"frame": 3, "time": 0.4},
        {"frame": 6, "time": 2.5},
    ]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_a_phone_video_is_upright(tmp_path, rotation, mirrored):
    stored = planted(SIZE, box_at(0))
    shown = stored.rotate(rotation, expand=True)
    shown = shown.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else shown
    (frame,) = ui.frames(write_video(tmp_path / "a.mov", [stored], rotation=rotation, mirrored=mirrored))
    assert frame.size == shown.size
    assert red_box_in(frame) == pytest.approx(red_box_in(shown), abs=1)


@pytest.mark.parametrize("suffix", [".mp4", ".webm", ".mkv"])
def test_a_written_video_has_its_times_and_colours_even_with_odd_sides(tmp_path, suffix):
    writer = VideoWriter(path := tmp_path / f"a:b{suffix}", 25)
    for seconds in (0, 0.04, 0.5):
        writer.write(Image.new("RGB", (101, 75), (200, 40, 90)), seconds)
    writer.close()
    times, pictures = zip(*read_video(f"file:{path}"), strict=True)
    assert times == pytest.approx((0, 0.04, 0.5))
    assert pictures[0].shape == (76, 102, 3)
    assert pictures[-1][30, 30].tolist() == pytest.approx([200, 40, 90], abs=4)


def test_a_file_that_is_cut_short_gives_its_frames_and_then_says_so(tmp_path):
    noise = [Image.effect_noise(SIZE, 40).convert("RGB") for _ in range(30)]
    data = write_video(tmp_path / "a.mp4", noise, movflags="faststart").read_bytes()
    frames = []
    with pytest.raises(ui.InputError, match=r"after \d+ frames"):
        frames.extend(ui.frames(data[: len(data) * 2 // 3]))
    assert 5 < len(frames) < 30


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"no video", "as a video"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n", "as a video"),
        (b"%PDF-1.4 x", "damaged"),
    ],
)
def test_a_bad_file_is_refused_when_it_is_opened(tmp_path, content, message):
    write_video(tmp_path / "other.ts", moving_box())
    (tmp_path / "a.m3u8").write_bytes(content)
    with pytest.raises(ui.InputError, match=message):
        ui.frames(tmp_path / "a.m3u8")


@pytest.mark.parametrize(
    "arguments", [{"source": None}, {"source": "missing.mp4"}, {"source": 987}, {"every": 0}, {"dpi": 1e6}]
)
def test_a_bad_argument_is_an_input_error(arguments):
    with pytest.raises(ui.InputError):
        ui.frames(**{"source": drawn_pdf([""])} | arguments)


def test_a_live_source_drops_the_frames_that_nobody_took():
    with network_camera() as (url, sent), ui.frames(url) as frames:
        assert frames.is_live
        first = next(frames).info["frame"]
        target = len(sent) + 100
        while len(sent) < target:
            time.sleep(0.01)
        assert next(frames).info["frame"] > first + 50
    assert "ultra-infer-live" not in [thread.name for thread in threading.enumerate()]


def test_an_error_does_not_show_a_streams_password():
    with network_camera(count=0) as (url, _), pytest.raises(ui.InputError, match="127.0.0.1") as raised:
        list(ui.frames(url))
    assert "secret" not in str(raised.value)


def test_an_animation_gives_each_frame_and_warns_where_only_one_is_read(tmp_path, caplog):
    path = write_pages(tmp_path / "a.gif", moving_box(3), duration=[50, 200, 50])
    assert [(frame.info["time"], red_box_in(frame)) for frame in ui.frames(path)] == [
        (0, box_at(0)),
        (0.05, box_at(1)),
        (0.25, box_at(2)),
    ]
    assert red_box_in(read_image(path)) == box_at(0)
    assert "only its first frame" in caplog.text


@pytest.mark.parametrize("name", ["scan.pdf", "scan.tif"])
def test_a_scan_gives_each_page_in_its_own_pixels_and_is_not_one_picture(tmp_path, name):
    path = write_pages(tmp_path / name, moving_box(3))
    pages = list(ui.frames(path))
    assert [(page.info, page.size) for page in pages] == [({"page": number}, SIZE) for number in (1, 2, 3)]
    np.testing.assert_allclose([red_box_in(page) for page in pages], [box_at(n) for n in range(3)], atol=1)
    with pytest.raises(ui.InputError, match="has 3 pages.*ui.frames"):
        read_image(path)


def test_a_tiffs_thumbnail_is_no_page(tmp_path):
    import tifffile

    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(np.asarray(planted(SIZE, box_at(0))))
        tiff.write(np.zeros((9, 16, 3), np.uint8), subfiletype=1)
    assert read_image(tmp_path / "a.tif").size == SIZE


@pytest.mark.parametrize("name", ["a.tif", "a.jpg", "a.png"])
def test_the_size_of_a_turned_picture_is_known_without_decoding_it(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    planted(SIZE, box_at(0)).save(tmp_path / name, exif=exif)
    assert read_size(tmp_path / name) == read_image(tmp_path / name).size == SIZE[::-1]


def test_a_drawn_page_has_the_resolution_and_the_rotation_that_are_asked_for():
    assert red_box_in(read_image(drawn_pdf([RED_SQUARE]))) == (100, 50, 150, 100)
    (page,) = ui.frames(drawn_pdf([RED_SQUARE], rotation=90), dpi=72)
    assert (page.size, red_box_in(page), page.getpixel((0, 0))) == ((72, 144), (36, 36, 54, 54), (255, 255, 255))


def test_a_document_past_a_limit_is_refused():
    with pytest.raises(ui.InputError, match="40,000 by 40,000 at 200 dpi"):
        read_image(drawn_pdf([""], size=(14400, 14400)))
    with pytest.raises(ui.InputError, match="10,001 pages, and the limit is 10,000"):
        ui.frames(drawn_pdf([""] * 10_001))
