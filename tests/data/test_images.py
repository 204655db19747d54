import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image
from torchvision import transforms

from tests.helpers import encoded, picture, write
from univ_ray.cli import main
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.contents import choose_pixel_scale
from univ_ray.data.images import UnreadableImage, View, decode
from univ_ray.data.layouts import read_samples
from univ_ray.data.pixel_scale import PixelScale
from univ_ray.data.settings import DataSettings
from univ_ray.errors import InputError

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
    scale = PixelScale((top, top, top))
    assert Catalogue().read(listing).pixel_scale == choose_pixel_scale(listing) == scale
    assert Catalogue(settings=DataSettings(pixel_max=7)).read(listing).pixel_scale.white == (
        7,
        7,
        7,
    )
    for name, pixels in images.items():
        found = View(16, 16).with_scale(scale).read((tmp_path / name / "0.png").read_bytes())
        assert np.array_equal(found[1:], (pixels if colour else pixels[:, :, [0, 0, 0]])[1:])


def test_one_stray_pixel_does_not_blacken_a_floating_point_image():
    image = Image.fromarray(np.array([[0.2, 1.01]], np.float32))
    assert np.array(decode(encoded(image, "TIFF")))[0, :, 0].tolist() == [51, 255]


PLANES = np.random.default_rng(1).integers(256, size=(6, 12, 20), dtype=np.uint8)


def as_tiff(array, **options):
    tifffile.imwrite(buffer := io.BytesIO(), array, **options)
    return buffer.getvalue()


def read_as_a_set(folder, contents, suffix=".tif", **settings):
    """Decode files as a job does, with the scale that it chooses for all of them."""
    for number, content in enumerate(contents):
        write(folder / "ab"[number % 2] / f"{number}{suffix}", content)
    samples = Catalogue(settings=DataSettings(**settings)).read(read_samples(str(folder)))
    return np.array([decode(content, None, samples.pixel_scale) for content in contents])


@pytest.mark.parametrize(
    "options",
    [
        {"photometric": "minisblack", "metadata": None},
        {"photometric": "minisblack", "planarconfig": "separate", "compression": "lzw"},
        {"imagej": True, "metadata": {"axes": "CYX"}},
        {"photometric": "minisblack", "ome": True, "metadata": {"axes": "CYX"}, "bigtiff": True},
    ],
)
def test_three_pages_or_planes_of_a_tiff_file_are_three_channels(options):
    assert np.array_equal(decode(as_tiff(PLANES[:3], **options)), np.dstack(PLANES[:3]))


def test_pages_count_however_they_were_written_and_a_thumbnail_does_not():
    with tifffile.TiffWriter(buffer := io.BytesIO()) as file:
        file.write(PLANES[0])
        file.write(PLANES[0, ::4, ::4], subfiletype=1)
        file.write(PLANES[1])
    assert np.array_equal(decode(buffer.getvalue()), np.dstack(PLANES[[0, 1, 1]]))


def test_many_bands_are_a_question_that_a_setting_answers(tmp_path):
    files = [
        as_tiff(np.dstack(PLANES) // k, photometric="minisblack", planarconfig="contig")
        for k in (1, 2)
    ]
    with pytest.raises(InputError, match=r"0\.tif: it has 6 bands.*bands=\[4,3,2\].*bands=1-6"):
        read_as_a_set(tmp_path, files)
    assert np.array_equal(
        read_as_a_set(tmp_path, files, bands=[6, 1, 4])[0], np.dstack(PLANES[[5, 0, 3]])
    )
    mean = read_as_a_set(tmp_path, files, bands="2-5")[0]
    assert np.abs(mean - PLANES[1:5].mean(0)[..., None]).max() < 1


@pytest.mark.parametrize("fourth", ["unspecified", "unassalpha"])
def test_twelve_bit_colour_beside_an_infrared_band_keeps_its_low_bits(fourth, tmp_path):
    counts = np.dstack(PLANES[:4]).astype(np.uint16) * 16
    files = [as_tiff(counts // k, photometric="rgb", extrasamples=[fourth]) for k in (1, 2)]
    assert np.abs(read_as_a_set(tmp_path, files)[0] - np.dstack(PLANES[:3]).astype(int)).max() <= 1


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(-1, 1, "f4"), (-1000, 400, "i2"), (29000, 29040, "u2"), (0, 1e-3, "f8"), (290, 310, "f4")],
)
def test_narrow_and_negative_ranges_keep_their_detail(low, high, dtype, tmp_path):
    values = low + (high - low) * (PLANES / 255)
    pixels = read_as_a_set(tmp_path, [as_tiff(plane.astype(dtype)) for plane in values])[..., 0]
    assert np.corrcoef(pixels.ravel(), PLANES.ravel())[0, 1] > 0.995
    assert np.ptp(pixels) > 150


def test_a_faint_stain_is_not_lost_beside_a_bright_one(tmp_path):
    stains = PLANES.reshape(2, 3, 12, 20) * np.array([250, 1, 250], np.uint16)[:, None, None]
    pixels = read_as_a_set(tmp_path, [as_tiff(one, photometric="minisblack") for one in stains])
    assert np.abs(pixels[0, :, :, 1] - PLANES[1].astype(int)).max() <= 2


def test_faint_scenes_at_distant_levels_keep_both_their_detail_and_their_level(tmp_path):
    levels = 10_000 + 8000 * np.arange(6, dtype=np.uint16)
    files = [as_tiff(level + plane // 8) for level, plane in zip(levels, PLANES, strict=True)]
    pixels = read_as_a_set(tmp_path, files)[..., 0]
    assert (np.diff(pixels.mean((1, 2))) > 5).all()
    assert np.corrcoef(pixels[0].ravel(), PLANES[0].ravel())[0, 1] > 0.98


def test_the_no_data_value_does_not_set_the_range(tmp_path):
    heights = PLANES[:2] / np.float32(255)
    heights[:, :3] = -9999
    pixels = read_as_a_set(tmp_path, list(map(as_tiff, heights)))[..., 0]
    assert np.array_equal(pixels[:, 3:], PLANES[:2, 3:])


def test_a_scientific_tiff_file_is_turned_upright():
    turned = as_tiff(
        np.rot90(PLANES[:3], axes=(1, 2)), photometric="minisblack", extratags=[(274, "H", 1, 6)]
    )
    assert np.array_equal(decode(turned), np.dstack(PLANES[:3]))


@pytest.mark.parametrize(
    ("mode", "options"), [("P", {}), ("CMYK", {}), ("YCbCr", {"compression": "jpeg"})]
)
@pytest.mark.parametrize("pages", [1, 2])
def test_bands_count_the_colours_of_a_tiff_file_and_not_its_inks_or_indices(mode, options, pages):
    image = RED.convert(mode)
    content = encoded(image, "TIFF", save_all=True, append_images=[image] * (pages - 1), **options)
    pixels = np.array(decode(content, None, PixelScale(bands=((3, 3), (2, 2), (1, 1)))), int)
    assert np.abs(pixels - (0, 0, 255)).max() <= 3


def test_an_eight_bit_infrared_band_that_is_called_alpha_is_not_transparency():
    bands = np.dstack(PLANES[:4])
    bands[0, 0, 3] = 255
    options = {"photometric": "rgb", "extrasamples": ["unassalpha"]}
    assert np.array_equal(decode(as_tiff(bands, **options)), bands[..., :3])
    bands[..., 3] = np.where(np.arange(20) < 5, 0, 255)
    assert np.all(np.array(decode(as_tiff(bands, **options)))[:, :5] == 255)


def test_a_band_that_a_file_of_many_lacks_is_refused(tmp_path):
    content = as_tiff(np.dstack(PLANES[:4]), photometric="rgb", extrasamples=["unspecified"])
    with pytest.raises(InputError, match="only 4 bands, and no band 8"):
        read_as_a_set(tmp_path, [content] * 2, bands=[8, 4, 3])


def test_a_contact_sheet_shows_the_chosen_bands(tmp_path):
    for name in "ab":
        write(tmp_path / "data" / name / "0.tif", as_tiff(PLANES))
    sheet = tmp_path / "sheet.png"
    assert main(["inspect", str(tmp_path / "data"), "bands=2", "--sheet", str(sheet)]) == 0
    assert abs(np.array(Image.open(sheet))[28:92, :64].mean() - PLANES[1].mean()) < 15
