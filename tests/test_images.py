"""Image files as users have them."""

import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import colours, write_colour
from PIL import Image, ImageOps

import lpaa
from lpaa.data.images import Reader, check_image, image_size, read_image, to_levels

FORMATS = Path(os.environ.get("LPAA_FORMATS", Path(__file__).parents[2] / "shared/formats"))
with_samples = pytest.mark.skipif(not FORMATS.is_dir(), reason="set LPAA_FORMATS to the samples")


def mean(name):
    return read_image(FORMATS / name).double().mean((1, 2)).tolist()


def distance(first, second):
    return (read_image(FORMATS / first).double() - read_image(FORMATS / second)).abs().mean()


@with_samples
def test_every_sample_loads_at_its_upright_size():
    files = [item.path for item in lpaa.load_data(FORMATS, "none")]

    assert len(files) == 161 + 8 + 5
    for file in files:
        check_image(file)
        assert read_image(file).shape == (3, *image_size(file))


@with_samples
def test_pngsuite():
    expected = {
        "basn0g16": [143.8] * 3,
        "basn6a08": [100.7, 191.2, 94.7],
        "basn0g01": [124.5] * 3,
        "basn2c08": [191.2] * 3,
        "basn3p08": [135.3, 135.3, 111.4],
    }
    for name, means in expected.items():
        assert mean(f"pngsuite/{name}.png") == pytest.approx(means, abs=1)
    twins = {"basi*": "basn{4}", "s??i*": "{3}n{4}", "oi*": "basn{4}", "z*": "z00n{4}"}
    for pattern, twin in twins.items():
        for file in (FORMATS / "pngsuite").glob(pattern):
            other = twin.replace("{3}", file.name[:3]).replace("{4}", file.name[4:])
            assert distance(file, f"pngsuite/{other}") == 0


@with_samples
def test_jpeg_orientations_and_modes():
    for number in range(2, 9):
        turned = f"exif-orientation/Landscape_{number}.jpg"
        assert distance(turned, "exif-orientation/Landscape_1.jpg") < 15
    assert distance("jpeg-modes/baseline.jpg", "jpeg-modes/progressive.jpg") == 0
    assert distance("jpeg-modes/cmyk.jpg", "jpeg-modes/reference.png") < 2
    assert mean("jpeg-modes/greyscale.jpg") == pytest.approx([94.0] * 3, abs=1)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("P", "png"), ("RGBA", "png"), ("LA", "png"), ("CMYK", "jpg"), ("RGB", "webp")],
)
def test_each_mode_gives_the_same_grey(tmp_path, mode, suffix):
    Image.new("RGB", (4, 2), (102,) * 3).convert(mode).save(file := tmp_path / f"a.{suffix}")

    assert (read_image(file).int() - 102).abs().max() <= 1
    assert Reader(channels=1)(file).shape == (1, 2, 4)


def test_saved_images_are_real_pngs_with_no_exif_or_gps(tmp_path):
    exif = Image.Exif()
    exif[0x0112], exif[0x8825] = 6, {1: "N", 2: (48.0, 8.0, 0.0)}
    (tmp_path / "in").mkdir()
    Image.new("RGB", (12, 8), "grey").save(tmp_path / "in/a.JPEG", exif=exif, comment="private")

    out = lpaa.run_attack(lpaa.MIFGSM(), colours(), tmp_path / "in", tmp_path / "run")

    for folder in ("images", "clean"):
        with Image.open(out / folder / "a.png") as saved:
            assert (saved.format, saved.size, saved.info, dict(saved.getexif())) == (
                "PNG",
                (8, 12),
                {},
                {},
            )


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path, side, recwarn):
    write_colour(file := tmp_path / "a.png", 0)
    header = b"IHDR" + struct.pack(">II", side, side) + file.read_bytes()[24:29]
    content = file.read_bytes()
    file.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])

    with pytest.raises(lpaa.InputError, match="150 megapixels"):
        check_image(file)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_a_file_that_was_cut_short_is_named(tmp_path, suffix):
    pixels = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := tmp_path / f"a.{suffix}")
    file.write_bytes(file.read_bytes()[:-500])

    with pytest.raises(lpaa.InputError, match=f"a.{suffix}"):
        check_image(file)


def test_floats_of_unknown_range_are_refused(tmp_path):
    Image.fromarray(np.full((2, 2), 0.5, np.float32)).save(tmp_path / "a.tif")

    with pytest.raises(lpaa.InputError, match="floats"):
        read_image(tmp_path / "a.tif")


def test_every_level_survives_a_full_step_in_float32():
    clean = torch.arange(16, 256, dtype=torch.uint8)

    assert to_levels(clean / 255 - 16 / 255, clean, 16 / 255).equal(clean - 16)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_size_and_pixels_follow_each_orientation(tmp_path, orientation, suffix):
    image, exif = Image.fromarray(np.arange(6, dtype=np.uint8).reshape(2, 3)), Image.Exif()
    exif[274] = orientation
    image.save(file := tmp_path / f"a.{suffix}", exif=exif)
    image.info["exif"] = exif.tobytes()
    upright = np.array(ImageOps.exif_transpose(image))

    assert read_image(file)[0].tolist() == upright.tolist()
    assert image_size(file) == upright.shape


def test_a_mistyped_tag_is_no_obstacle(tmp_path):
    tags = struct.pack("<HHHIIHHI8s", 2, 274, 3, 1, 6, 282, 2, 3, b"72")  # a resolution as text
    Image.new("RGB", (3, 2)).save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)

    assert read_image(tmp_path / "a.jpg").shape == (3, 3, 2)


def test_a_deep_tiff_is_read_by_its_tags_or_refused(tmp_path):
    levels = np.array([[0, 51 * 257]], np.uint16)
    Image.fromarray(levels).save(tmp_path / "white.tif", tiffinfo={262: 0})
    Image.fromarray(levels.astype(np.int32)).save(tmp_path / "signed.tif")
    Image.new("L", (2, 1)).save(tmp_path / "bytes.tif", tiffinfo={339: 2})

    assert read_image(tmp_path / "white.tif")[0].tolist() == [[255, 204]]
    for name in ("signed.tif", "bytes.tif"):
        with pytest.raises(lpaa.InputError, match="range is not known"):
            check_image(tmp_path / name)


def turning_exif():
    exif = Image.Exif()
    exif[0x010F], exif[0x0112] = "maker", 6
    return exif.tobytes()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", ["png", "webp", "jpg"])
def test_damaged_exif_does_not_keep_an_image_from_being_read(tmp_path, suffix):
    path, whole = tmp_path / f"a.{suffix}", turning_exif()
    for at in range(6, len(whole)):
        for exif in (
            whole[:at],
            *(whole[:at] + each + whole[at + 1 :] for each in (b"\0", b"\xff")),
        ):
            Image.new("L", (3, 2), 9).save(path, exif=exif, lossless=True, quality=100)

            assert read_image(path).shape[1:] == image_size(path)
            assert read_image(path).unique().tolist() == [9]


def test_a_pngs_orientation_may_follow_its_pixels(tmp_path):
    Image.new("L", (3, 2)).save(path := tmp_path / "a.png", exif=turning_exif())
    png = path.read_bytes()
    tags, pixels, end = (png.index(name) - 4 for name in (b"eXIf", b"IDAT", b"IEND"))
    path.write_bytes(png[:tags] + png[pixels:end] + png[tags:pixels] + png[end:])

    assert read_image(path).shape == (3, 3, 2)
