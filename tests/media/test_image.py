import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import support
import ultra_infer as ui
from ultra_infer.media.image import list_images, read_image

PHOTO = support.photo("chelsea")


def encoded(image, kind="PNG", **settings):
    image.save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


def test_a_phone_photo_is_turned_upright():
    (exif := Image.Exif())[0x0112] = 6
    assert read_image(encoded(PHOTO.rotate(90, expand=True), exif=exif)).tobytes() == PHOTO.tobytes()


def test_what_is_transparent_is_white():
    assert read_image(encoded(Image.new("RGBA", (1, 1)))).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("mode", ["L", "1", "P", "CMYK"])
def test_other_modes_are_their_rgb_conversion(mode):
    assert read_image(encoded(PHOTO.convert(mode), "TIFF")).tobytes() == PHOTO.convert(mode).convert("RGB").tobytes()


def test_sixteen_bits_are_scaled_not_clipped():
    image = read_image(encoded(Image.fromarray(np.uint16([[0, 257 * 100, 65535]]))))
    assert np.asarray(image)[0, :, 0].tolist() == [0, 100, 255]


def test_an_array_is_bgr_and_may_be_a_crop():
    crop = np.asarray(PHOTO)[10:200, 30:300]
    assert read_image(crop[..., ::-1]).tobytes() == read_image(crop, "rgb").tobytes() == crop.tobytes()


def gigapixels():
    data = bytearray(encoded(Image.new("L", (1, 1))))
    data[16:24] = struct.pack(">II", 90_000, 90_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (encoded(PHOTO, "JPEG")[:4000], "truncated"),
        (gigapixels(), "limit of 80,000,000"),
        (b"notes", "not an image"),
        (np.zeros((4, 4, 3), np.float32), "must hold integers"),
        (np.zeros((3, 8, 8), np.uint8), "channels first"),
        ("missing.jpg", "missing.jpg"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_image_is_named(source, message):
    with pytest.raises(ui.InputError, match=message):
        read_image(source)


def test_a_folder_yields_only_its_images(tmp_path):
    for name in ("b.JPG", "a.png", ".DS_Store", "._a.png", "notes.txt"):
        (tmp_path / name).write_bytes(encoded(PHOTO))
    assert [read_image(path).size and path.name for path in list_images(tmp_path)] == ["a.png", "b.JPG"]
