"""Decode TIFF images with tifffile, because Pillow decodes many variants incorrectly."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from sufl_jax.data.images.pixels import Pixels, apply_orientation, composite_on_white, is_transposed

Page = Any  # tifffile annotates its enum attributes as int
MAX_PIXELS = 179_000_000  # Pillow's limit, at up to four samples per pixel
COLOR_SAMPLES = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
GRAY = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK)
ALPHA = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
FULL_RANGE = [0, 255, 128, 255, 128, 255]  # YCbCr's ReferenceBlackWhite, as in JPEG


def read_tiff_shape(file: IO[bytes]) -> tuple[int, int, int]:
    """Return the shape of `decode_tiff(file)`, reading only the header."""
    with _open_single_page(file) as page:
        size = page.imagelength, page.imagewidth
        height, width = size[::-1] if is_transposed(_get_orientation(page)) else size
        _, bands = _classify_extra_samples(page)
        return height, width, (1 if page.photometric in GRAY else 3) + len(bands)


def decode_tiff(file: IO[bytes]) -> Pixels:
    """Decode `file` to grayscale or RGB plus extra bands, applying orientation and alpha."""
    with _open_single_page(file) as page:
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planes, H, W, samples]
        samples = np.moveaxis(planes, 0, 2).reshape(*planes.shape[1:3], -1)
        max_value = _get_max_value(page)
        if samples.dtype == bool:
            samples = samples.astype(np.uint8)
        color = samples[..., : COLOR_SAMPLES[page.photometric]]
        color, white = _convert_color(page, color, max_value)
        alphas, bands = _classify_extra_samples(page)
        for index, premultiplied in alphas.items():
            opacity = samples[..., index : index + 1] / max_value
            if opacity.min() < 0 or opacity.max() > 1:
                raise ValueError(f"the alpha channel is outside 0..{max_value}")
            if premultiplied and page.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB):
                raise ValueError(f"{page.photometric.name} with associated alpha is unsupported")
            color = composite_on_white(color, opacity, white, premultiplied)
        if color.dtype == np.uint8 and white < 255:
            color = (color * (255 / white)).round().astype(np.uint8)
        pixels = np.concatenate([color, samples[..., bands]], axis=2) if bands else color
        return apply_orientation(pixels, _get_orientation(page))


@contextmanager
def _open_single_page(file: IO[bytes]) -> Iterator[Page]:
    # OME metadata would include the pages of other files.
    with tifffile.TiffFile(file, is_ome=False) as tiff:
        pages: list[Any] = [page.aspage() for page in tiff.pages]
        if not (pages := [page for page in pages if not (page.is_reduced or page.is_mask)]):
            raise ValueError("the TIFF has no full-size page")
        page = pages[0]
        count = len(pages) * page.imagedepth
        if count == 1 and (tiff.is_imagej or tiff.is_shaped or tiff.is_stk):
            count = tiff.series[0].size // page.size  # these may list only a stack's first page
        if count > 1:
            raise ValueError(f"the TIFF is a stack of {count} pages; save each as a file")
        if page.samplesperpixel < COLOR_SAMPLES.get(page.photometric, np.inf):
            name = getattr(page.photometric, "name", page.photometric)
            raise ValueError(f"color space {name} is unsupported; convert it to grayscale or RGB")
        if page.dtype is None or page.dtype.kind not in "buif":
            raise ValueError(f"TIFF dtype {page.dtype} is unsupported; convert it to a real dtype")
        if page.imagelength * page.imagewidth * max(4, page.samplesperpixel) > 4 * MAX_PIXELS:
            raise ValueError(f"shape {page.shape} exceeds the limit of {MAX_PIXELS:,} pixels")
        end = max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
        if end > tiff.filehandle.size:
            raise ValueError("the TIFF is truncated")
        yield page


def _get_orientation(page: Page) -> int:
    return page.tags.valueof("Orientation", 1)


def _classify_extra_samples(page: Page) -> tuple[dict[int, bool], list[int]]:
    """Return `{alpha_index: is_premultiplied}` and the non-alpha extra band indices of `page`."""
    extras = range(COLOR_SAMPLES[page.photometric], page.samplesperpixel)
    kinds = zip(extras, page.extrasamples, strict=False)
    alphas = {index: kind == EXTRASAMPLE.ASSOCALPHA for index, kind in kinds if kind in ALPHA}
    return alphas, [index for index in extras if index not in alphas]


def _get_max_value(page: Page) -> int:
    if page.dtype.kind == "f":
        return 1
    # Unequal depths, as in RGB 565, are scaled to the dtype's full range.
    bits = page.bitspersample if isinstance(page.bitspersample, int) else 8 * page.dtype.itemsize
    return 2 ** (bits - (page.dtype.kind == "i")) - 1


def _convert_color(page: Page, samples: Pixels, max_value: int) -> tuple[Pixels, int]:
    """Return `samples` as grayscale or RGB, and their white level (maximum intensity)."""
    if page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB):
        return samples, max_value
    if samples.dtype.kind != "u":
        raise ValueError(f"{page.photometric.name} with dtype {samples.dtype} is unsupported")
    match page.photometric:
        case PHOTOMETRIC.MINISWHITE:
            return max_value - samples, max_value
        case PHOTOMETRIC.PALETTE:
            return _apply_palette(page.colormap.T, samples[..., 0])
        case PHOTOMETRIC.SEPARATED if page.tags.valueof("InkSet", 1) == 1:
            rgb = (max_value - samples[..., :3]) * ((max_value - samples[..., 3:]) / max_value)
            return rgb.round().astype(samples.dtype), max_value
        case PHOTOMETRIC.YCBCR if max_value == 255:
            return _convert_ycbcr(page, samples), max_value
    raise ValueError("YCbCr over 8 bits and non-CMYK inks are unsupported; convert the TIFF to RGB")


def _apply_palette(palette: np.ndarray, indices: np.ndarray) -> tuple[Pixels, int]:
    """Look up `indices` in a 16-bit `palette`, undoing any scaling from 8-bit colors."""
    for unit in (257, 256, 1):
        if not (palette % unit).any() and palette.max() <= 255 * unit:
            return (palette // unit).astype(np.uint8)[indices], 255
    return palette[indices], 65535


def _convert_ycbcr(page: Page, samples: Pixels) -> Pixels:
    if page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG) and page.planarconfig == 1:
        return samples  # the JPEG decoder has converted them
    fractions = page.tags.valueof("ReferenceBlackWhite")
    if fractions and np.divide(fractions[::2], fractions[1::2]).tolist() != FULL_RANGE:
        raise ValueError("video-range YCbCr is unsupported; convert the TIFF to RGB")
    image = Image.frombytes("YCbCr", samples.shape[1::-1], samples.tobytes())
    return np.asarray(image.convert("RGB"))
