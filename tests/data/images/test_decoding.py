import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from sufl_jax.data import load
from sufl_jax.data.images import tiff
from sufl_jax.data.images.image_directory import read_images
from sufl_jax.data.samples import read_samples

RGB = np.random.default_rng(0).integers(0, 256, (20, 36, 3), np.uint8)
RGB16 = np.random.default_rng(1).integers(0, 65536, (20, 36, 3), np.uint16)
GRAY, ALPHA = RGB[..., 0], RGB[..., 1]
OPACITY = RGB16[..., 2:] / 65535
FLAT = np.full((32, 32, 3), [200, 100, 30], np.uint8)
PALETTE = np.random.default_rng(2).integers(0, 256, (3, 256), np.uint16)
BANDS = np.dstack([RGB16, RGB16[..., :2] // 2])
GRAY32 = RGB16[..., 0].astype(np.uint32) * 65521
BLENDED = (RGB16 * OPACITY + 65535 * (1 - OPACITY)) / 257
CMYK = np.dstack([RGB, ALPHA])


def convert_color_mode(pixels, source, target):
    image = Image.frombytes(source, pixels.shape[1::-1], pixels.tobytes())
    return np.asarray(image.convert(target))


TIFFS = {  # stored array, writer options, expected pixels, tolerance
    "16-bit color": (RGB16, {}, RGB16 / 257, 1e-4),
    "big-endian": (RGB16, {"byteorder": ">"}, RGB16 / 257, 1e-4),
    "planar": (
        np.moveaxis(RGB16, 2, 0),
        {"photometric": "rgb", "planarconfig": 2},
        RGB16 / 257,
        1e-4,
    ),
    "tiled": (RGB16, {"tile": (16, 16), "compression": "zlib"}, RGB16 / 257, 1e-4),
    "lzw": (RGB16, {"compression": "lzw", "predictor": True, "bigtiff": True}, RGB16 / 257, 1e-4),
    "jpeg": (FLAT, {"compression": "jpeg"}, FLAT, 3),
    "white is zero": (
        RGB16[..., 0],
        {"photometric": "miniswhite"},
        255 - RGB16[..., 0] / 257,
        1e-4,
    ),
    "1-bit": (GRAY > 99, {"photometric": "miniswhite"}, 255 * (GRAY <= 99), 0),
    "4-bit": (GRAY // 16, {"bitspersample": 4}, GRAY // 16 * 17, 0),
    "12-bit": (RGB16[..., 0] >> 4, {"bitspersample": 12}, (RGB16[..., 0] >> 4) / 257, 1e-5),
    "signed": (RGB16.view(np.int16), {"photometric": "rgb"}, RGB16.view(np.int16) / 257, 1e-4),
    "signed bytes": (GRAY.view(np.int8), {}, GRAY.view(np.int8), 0),
    "32-bit": (GRAY32, {}, GRAY32 / 257, 0),
    "float16": (GRAY.astype("f2") / 4, {}, GRAY / 4, 0),
    "float32": (RGB.astype("f4") / 4, {"photometric": "rgb"}, RGB / 4, 0),
    "float64": (GRAY + 1e12, {}, GRAY + 1e12, 0),
    "palette": (GRAY, {"colormap": PALETTE * 257}, PALETTE.T[GRAY], 0),
    "deep palette": (GRAY, {"colormap": PALETTE * 99}, PALETTE.T[GRAY] * 99 / 257, 1e-4),
    "alpha": (np.dstack([RGB16, RGB16[..., 2]]), {"extrasamples": [2]}, BLENDED, 0.01),
    "associated alpha": (
        np.dstack([(RGB16 * OPACITY).astype("u2"), RGB16[..., 2]]),
        {"extrasamples": [1]},
        BLENDED,
        0.01,
    ),
    "gray and alpha": (RGB16[..., ::2], {"extrasamples": [2]}, BLENDED[..., 0], 0.01),
    "cmyk": (CMYK, {"photometric": "separated"}, convert_color_mode(CMYK, "CMYK", "RGB"), 1),
    "ycbcr": (convert_color_mode(RGB, "RGB", "YCbCr"), {"photometric": "ycbcr"}, RGB, 4),
    "bands": (BANDS, {"photometric": "minisblack", "planarconfig": 1}, BANDS / 257, 1e-4),
    "infrared": (CMYK, {"photometric": "rgb", "extrasamples": [0]}, CMYK, 0),
}


def read_image(path):
    return read_samples(str(path)).x[0]


def assert_reads(path, expected, tolerance=0):
    pixels = read_image(path)
    assert pixels.shape == np.atleast_3d(expected).shape
    assert np.abs(pixels.astype(float) - np.atleast_3d(expected)).max() <= tolerance


@pytest.mark.parametrize("variant", TIFFS)
def test_tiff_variants(tmp_path, variant):
    stored, options, expected, tolerance = TIFFS[variant]
    tifffile.imwrite(path := tmp_path / "a.tif", stored, **options)
    assert_reads(path, expected, tolerance)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="a.tif is not a readable image"):
        read_image(path)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientations(tmp_path, orientation):
    image = Image.fromarray(RGB)
    image.getexif()[274] = orientation
    tags = [(274, "H", 1, orientation)]
    tifffile.imwrite(tmp_path / "a.tif", RGB * np.uint16(257), extratags=tags)
    assert_reads(tmp_path / "a.tif", np.asarray(ImageOps.exif_transpose(image)))


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (RGB16, RGB16 / 257),
        (RGB16[..., ::2], BLENDED[..., 0]),
        (np.dstack([RGB16, RGB16[..., 2]]), BLENDED),
        (RGB16[..., 0], RGB16[..., 0] / 257),
    ],
)
def test_16_bit_png(tmp_path, stored, expected):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(stored.copy()))
    assert_reads(tmp_path / "a.png", expected, 0.003)


def test_previews_are_ignored(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(RGB[::2, ::2], subfiletype=1)
        writer.write(RGB)
    assert_reads(tmp_path / "a.tif", RGB)
    flat = Image.fromarray(FLAT)
    flat.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[flat.resize((8, 8))])
    assert_reads(tmp_path / "a.jpg", FLAT, 3)


@pytest.mark.parametrize(
    ("stored", "options", "variant"),
    [
        (np.stack([GRAY] * 5), {}, "stack of 5 pages"),
        (np.stack([GRAY] * 5), {"imagej": True, "truncate": True}, "stack of 5 pages"),
        (np.stack([GRAY] * 5), {"volumetric": True, "tile": (16, 16)}, "stack of 5 pages"),
        (RGB, {"photometric": "cielab"}, "CIELAB"),
        (GRAY.astype(np.complex64), {}, "complex"),
        (np.zeros((40, 40), np.uint8), {}, "exceeds the limit"),
    ],
)
def test_unsupported_tiff_raises(tmp_path, monkeypatch, stored, options, variant):
    monkeypatch.setattr(tiff, "MAX_PIXELS", 1000)
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    with pytest.raises(ValueError, match=variant):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("extension", ["gif", "png", "webp"])
def test_animation_raises(tmp_path, extension):
    path = tmp_path / f"a.{extension}"
    Image.fromarray(RGB).save(path, save_all=True, append_images=[Image.fromarray(~RGB)])
    with pytest.raises(ValueError, match="multiple frames"):
        read_image(path)


def encode_ppm(pixels):
    stored = pixels.astype(pixels.dtype.newbyteorder(">"))
    return b"P6 36 20 %d " % np.iinfo(pixels.dtype).max + stored.tobytes()


@pytest.mark.parametrize(
    ("extension", "encode"), [("ppm", encode_ppm), ("jp2", imagecodecs.jpeg2k_encode)]
)
def test_lossy_bit_depth_raises(tmp_path, extension, encode):
    (path := tmp_path / f"a.{extension}").write_bytes(encode(RGB))
    assert_reads(path, RGB)
    path.write_bytes(encode(RGB16))
    with pytest.raises(ValueError, match="over 8 bits"):
        read_image(path)


@pytest.mark.parametrize(
    ("other", "cause"),
    [(GRAY.astype("f4"), "is float"), (GRAY32, "is 32-bit"), (BANDS, "has 5 bands")],
)
def test_mixed_depths_or_band_counts_raise(tmp_path, other, cause):
    (tmp_path / "a").mkdir()
    tifffile.imwrite(tmp_path / "a/1.tif", RGB16[..., 0])
    layout = {"planarconfig": 1} if other.ndim == 3 else {}
    tifffile.imwrite(tmp_path / "a/2.tif", other, photometric="minisblack", **layout)
    for read in (lambda: load(tmp_path), lambda: read_samples(str(tmp_path), shape=(8, 8, 1))):
        with pytest.raises(ValueError, match=f"2.tif {cause}"):
            read()


def test_read_images_applies_channel_count_and_resize_function(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", FLAT * np.uint16(257))
    assert np.allclose(read_images([path], (8, 8, 1)), 121.92)
    resized = read_images([path], (2, 3, 3), resize=lambda x, size: -x[: size[0], : size[1]])
    assert np.array_equal(-resized[0], FLAT[:2, :3])
