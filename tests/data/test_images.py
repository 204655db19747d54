import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from torchvision import transforms

from tests.helpers import encoded, picture, write
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.contents import pixel_max_of
from univ_ray.data.images import UnreadableImage, View, decode
from univ_ray.data.layouts import read_samples
from univ_ray.data.settings import DataSettings

RED = Image.new("RGB", (16, 12), (255, 0, 0))


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (RED.convert("CMYK"), "JPEG", (255, 0, 0)),
        (RED.convert("L"), "JPEG", (76, 76, 76)),
        (RED.convert("P"), "PNG", (255, 0, 0)),
        (Image.new("1", (16, 12), 1), "PNG", (255, 255, 255)),
        *[(RED, kind, (255, 0, 0)) for kind in ("WEBP", "BMP", "TIFF", "PPM", "GIF")],
    ],
)
def test_every_mode_and_format_becomes_rgb(image, kind, colour):
    pixels = np.array(decode(encoded(image, kind)), dtype=int)
    assert pixels.shape == (12, 16, 3)
    assert np.abs(pixels - colour).max() <= 3


def test_exif_orientation_is_applied():
    upright = picture("exif")
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = encoded(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert np.array_equal(decode(stored), upright)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bit_grey_is_scaled_not_clipped(kind):
    ramp = Image.fromarray(np.array([[0, 257 * 64, 257 * 128, 65535]], dtype=np.uint16))
    assert np.array(decode(encoded(ramp, kind)))[0, :, 0].tolist() == [0, 64, 128, 255]


def test_floating_point_grey_is_scaled():
    ramp = Image.fromarray(np.array([[0, 0.2, 1]], dtype=np.float32))
    assert np.array(decode(encoded(ramp, "TIFF")))[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_noise_under_transparency_does_not_show(mode):
    image = picture("noise").convert(mode)
    if mode == "P":
        content = encoded(image, transparency=bytes(256))
    else:
        image.putalpha(0)
        content = encoded(image)
    assert np.all(np.array(decode(content)) == 255)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not an image"),
        (encoded(picture(1, side=64), "JPEG")[:1200], "damaged"),
        (encoded(picture(1, side=64))[:1200], "damaged"),
    ],
    ids=["empty", "html", "jpeg", "png"],
)
def test_unreadable_files_give_their_reason(content, reason):
    with pytest.raises(UnreadableImage, match=reason):
        decode(content)


@pytest.mark.parametrize("side", [13_300, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    content = bytearray(encoded(RED))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(UnreadableImage, match="limit of 175,000,000 pixels"):
        decode(bytes(content))


@pytest.mark.parametrize("size", [(97, 64), (64, 131), (20, 33)])
def test_a_view_is_torchvisions_resize_and_centre_crop(size):
    image = picture("view", side=140).resize(size)
    resize = transforms.Resize(37, transforms.InterpolationMode.BICUBIC)
    expected = np.array(transforms.CenterCrop(32)(resize(image)), dtype=int)
    assert np.abs(View(32, 37).cut(image) - expected).max() <= 1


def deep_png(values):
    """16-bit colour, which Pillow cannot write."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize("top", [1, 255, 1023, 4095, 65535])
@pytest.mark.parametrize("colour", [False, True])
def test_a_deep_data_set_has_one_range_and_looks_as_in_eight_bits(top, colour, tmp_path):
    colour &= top > 1
    bright = np.random.default_rng(0).integers(256, size=(16, 16, 3))
    images = {"bright": bright, "dim": bright // 8}
    for name, pixels in images.items():
        values = (pixels if colour else pixels[:, :, 0]) * top / 255
        if top == 1:
            values[0, 0] = 1.01
            content = encoded(Image.fromarray(values.astype(np.float32)), "TIFF")
        else:
            values = values.round().astype(np.uint16)
            content = deep_png(values) if colour else encoded(Image.fromarray(values))
        write(tmp_path / name / "0.png", content)
    listing = read_samples(str(tmp_path))
    assert Catalogue().read(listing).pixel_max == pixel_max_of(listing) == top
    assert Catalogue(settings=DataSettings(pixel_max=7)).read(listing).pixel_max == 7
    for name, pixels in images.items():
        found = View(16, 16).ranged(top).read((tmp_path / name / "0.png").read_bytes())
        assert np.array_equal(found[1:], (pixels if colour else pixels[:, :, [0, 0, 0]])[1:])


def test_one_stray_pixel_does_not_blacken_a_floating_point_image():
    image = Image.fromarray(np.array([[0.2, 1.01]], np.float32))
    assert np.array(decode(encoded(image, "TIFF")))[0, :, 0].tolist() == [51, 255]
