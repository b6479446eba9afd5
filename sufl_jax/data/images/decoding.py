"""Decode one image file, raising ValueError if decoding would lose data."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from sufl_jax.data.images.pixels import Pixels, apply_orientation, composite_on_white, is_transposed

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
HIGH_DEPTH_MODES = ("I", "I;16", "I;16B", "I;16L", "F")
SINGLE_IMAGE_FORMATS = (
    "MPO",
    "PSD",
)  # formats whose extra frames are previews, depth maps or layers
SIMPLE_PNG_CHUNKS = {
    b"IHDR",
    b"IDAT",
    b"IEND",
    b"pHYs",
    b"sRGB",
    b"gAMA",
    b"cHRM",
    b"tIME",
    b"bKGD",
}
SMALL_FILE_BYTES = 30_000  # bytes; below this, Python overhead exceeds the decoding time


def read_image_shape(path: Path) -> tuple[int, int, int]:
    """Return the full-size shape of `decode_image(path)`, reading only the header."""
    with _open_image(path) as file:
        if file.peek(4).startswith(TIFF_SIGNATURES):
            from sufl_jax.data.images.tiff import read_tiff_shape

            return read_tiff_shape(file)
        if png := _read_simple_png(file):
            return png[1]
        image = Image.open(file)
        is_swapped = "exif" in image.info and is_transposed(_get_orientation(image))
        height, width = image.size if is_swapped else image.size[::-1]
        return height, width, _get_channel_count(image)


def decode_image(path: Path, min_side: int | None = None) -> Pixels:
    """Decode `path` to grayscale, RGB or TIFF bands, applying orientation and alpha compositing.

    The file's dtype is preserved. A JPEG may be decoded at a reduced size of at least `min_side`.
    """
    with _open_image(path) as file:
        if file.peek(4).startswith(TIFF_SIGNATURES):
            from sufl_jax.data.images.tiff import decode_tiff

            return decode_tiff(file)
        if png := _read_simple_png(file):
            return _decode_png(png[0]).reshape(png[1])
        image: Image.Image = Image.open(file)
        if image.format not in SINGLE_IMAGE_FORMATS and getattr(image, "is_animated", False):
            raise ValueError(f"{image.format} has multiple frames; save each as a file")
        if _is_16_bit_png(image):
            return apply_orientation(_decode_16_bit_png(path), _get_orientation(image))
        if _is_decoding_lossy(image, path):
            raise ValueError(f"{image.format} has over 8 bits; convert it to TIFF or PNG")
        if min_side:
            image.draft(None, (min_side, min_side))
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode in HIGH_DEPTH_MODES:
            is_16_bit = image.mode == "I" and image.format in ("PNG", "PPM")
            return np.asarray(image, np.uint16 if is_16_bit else None)[..., None]
        mode = "L" if _get_channel_count(image) == 1 else "RGB"
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


@contextmanager
def _open_image(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with open(path, "rb") as file:
            yield file
    except Image.UnidentifiedImageError as error:
        raise ValueError(f"{path} is not a readable image: unknown format") from error
    except Exception as error:  # each decoder raises different types for a corrupt file
        raise ValueError(f"{path} is not a readable image: {error}") from error


def _read_simple_png(file: io.BufferedReader) -> tuple[bytes, tuple[int, int, int]] | None:
    """Return the bytes and shape of `file` if it is a small 8-bit PNG without metadata, or None.

    Only grayscale and RGB qualify. Decoding with libpng is 5x faster than `Image.open` alone.
    """
    if not file.peek(4).startswith(b"\x89PNG"):
        return None
    content, offset, name = file.read(SMALL_FILE_BYTES), 8, b"IHDR"
    while offset + 12 <= len(content) and name in SIMPLE_PNG_CHUNKS:
        length, name = struct.unpack_from(">I4s", content, offset)
        offset += 12 + length
    if name == b"IEND" and content[24:26] in (b"\x08\x00", b"\x08\x02"):
        width, height = struct.unpack_from(">II", content, 16)
        if width * height <= 1024 * len(content):  # Deflate's maximum compression ratio
            return content, (height, width, content[25] + 1)
    file.seek(0)
    return None


def _get_orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _get_decoder_arguments(image: Any) -> Any:
    return image.tile[0][3] if image.tile else None


def _get_channel_count(image: Image.Image) -> int:
    if image.format == "PNG" and _get_decoder_arguments(image) == "LA;16B":
        return 1  # Pillow reports RGBA
    return 1 if image.mode in ("1", "L", "LA", *HIGH_DEPTH_MODES) else 3


def _is_16_bit_png(image: Image.Image) -> bool:
    """Return whether `image` is a 16-bit PNG whose color or transparency Pillow would degrade."""
    if image.format != "PNG" or not str(_get_decoder_arguments(image)).endswith(";16B"):
        return False
    return image.mode not in HIGH_DEPTH_MODES or "transparency" in image.info


def _decode_png(content: bytes) -> np.ndarray:
    import imagecodecs  # imported lazily: no other format needs its shared libraries

    return imagecodecs.png_decode(content)


def _decode_16_bit_png(path: Path) -> Pixels:
    pixels = np.atleast_3d(_decode_png(path.read_bytes()))
    if pixels.shape[2] in (2, 4):
        return composite_on_white(pixels[..., :-1], pixels[..., -1:] / 65535, 65535)
    return pixels


def _is_decoding_lossy(image: Image.Image, path: Path) -> bool:
    """Return whether Pillow would silently reduce `image` to 8 bits or misread it."""
    if image.mode in HIGH_DEPTH_MODES:
        return image.format == "FITS"  # read in the wrong byte order, and without its offset
    match image.format:
        case "PPM":
            max_value = _get_decoder_arguments(image)[-1]
            return isinstance(max_value, int) and max_value > 255
        case "JPEG2000":  # the first component's depth, in the SIZ segment
            return path.read_bytes().partition(b"\xff\x4f\xff\x51")[2][38] & 0x7F >= 8
        case "AVIF":  # high_bitdepth, in the av1C box
            return bool(path.read_bytes().partition(b"av1C")[2][2] & 0x40)
        case "SGI":
            return path.read_bytes()[3] > 1
    return False
