"""Resize an image to a target size by padding, stretching or cropping to its foreground."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Shaped
from PIL import Image

from sufl_jax.data.images.pixels import Pixels

Resize = Callable[[Pixels, tuple[int, ...]], Pixels]
INK_MARGIN = 2  # pixels retained around the strokes
MAX_STRETCH = 2  # keeps horizontal and vertical strokes distinguishable


def resize_with_padding(
    pixels: Pixels, size: tuple[int, ...], background: int | None = None
) -> Pixels:
    """Letterbox `pixels` to `size`, padding with `background` or, if None, the border median."""
    factor = min(size[0] / pixels.shape[0], size[1] / pixels.shape[1])
    height, width = (max(1, round(side * factor)) for side in pixels.shape[:2])
    return _resize_and_center(pixels, height, width, size, background)


def resize_with_stretch(pixels: Pixels, size: tuple[int, ...]) -> Pixels:
    """Resize `pixels` to `size`, padding if the aspect ratio change would exceed `MAX_STRETCH`."""
    factors = np.divide(size, pixels.shape[:2])
    sides = np.minimum(factors, MAX_STRETCH * factors.min()) * pixels.shape[:2]
    return _resize_and_center(pixels, max(1, round(sides[0])), max(1, round(sides[1])), size, None)


def _resize_and_center(
    pixels: Pixels, height: int, width: int, size: tuple[int, ...], background: int | None
) -> Pixels:
    if (height, width) != pixels.shape[:2]:
        pixels = _resize_bilinear(pixels, height, width)
    if (height, width) == size:
        return pixels
    canvas = np.empty((*size, pixels.shape[2]), pixels.dtype)
    canvas[:] = np.median(_get_border(pixels), axis=0) if background is None else background
    top, left = (size[0] - height) // 2, (size[1] - width) // 2
    canvas[top : top + height, left : left + width] = pixels
    return canvas


def _resize_bilinear(pixels: Pixels, height: int, width: int) -> Pixels:
    def resize_plane(plane: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(plane).resize((width, height), Image.Resampling.BILINEAR))

    planes = np.moveaxis(pixels, 2, 0)
    if pixels.dtype == np.uint8:
        return np.dstack([*map(resize_plane, [pixels] if len(planes) == 3 else planes)])
    base = 0 if pixels.dtype == np.float32 else np.float64(pixels.min())  # Pillow has no float64
    return np.dstack([resize_plane((plane - base).astype("f")) + base for plane in planes])


def _get_border(pixels: Pixels) -> Shaped[np.ndarray, "n C"]:
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])


def crop_to_ink(ink: Pixels, size: tuple[int, ...]) -> Pixels:
    """Crop `ink` to the bounding box of its nonzero pixels, and letterbox it to `size`."""
    return resize_with_padding(ink[_find_bounding_box(ink > 0)], size, background=0)


def resize_character_image(scan: Pixels, size: tuple[int, ...]) -> Pixels:
    """Convert the character image `scan` to a bright foreground on zero, cropped and resized.

    `scan` can have either polarity. `size` is the output height and width.
    """
    gray = scan.mean(axis=2, keepdims=True)
    extrema = gray.min(), gray.max()
    # Strokes may fill the border of a tight crop, or most of its interior, but rarely both.
    is_light = max(_get_border(gray).mean(), gray.mean()) > np.mean(extrema)
    ink = -gray if is_light else gray
    level = np.median(background := ink[ink <= (ink.min() + ink.max()) / 2])
    noise = 6 * np.median(np.abs(background - level))
    ink = np.where(ink > level + noise, ink - level, 0)
    ink = ink[_find_bounding_box(ink > ink.max() / 8, INK_MARGIN)]  # excludes JPEG ringing, noise
    contrast = -level if is_light else max(extrema[1], 255) - level  # from background to full ink
    ink = ink * (255 / contrast if contrast > 0 else 1)
    return crop_to_ink(ink.clip(0, 255).round().astype(np.uint8), size)


def _find_bounding_box(mask: Pixels, margin: int = 0) -> tuple[slice, ...]:
    indices = (np.flatnonzero(mask.any(axis=(axis, 2))) for axis in (1, 0))
    return tuple(
        slice(max(0, span[0] - margin), span[-1] + 1 + margin) if len(span) else slice(None)
        for span in indices
    )


def is_cropped_ink(images: Shaped[np.ndarray, "n H W C"]) -> bool:
    """Return whether `images` have a zero background and foreground at two opposite edges."""
    mask = np.asarray(images[:: len(images) // 256 + 1]) > 0
    rows, columns = mask.max(axis=(2, 3)), mask.max(axis=(1, 3))
    spanning = (rows[:, 0] & rows[:, -1]) | (columns[:, 0] & columns[:, -1])
    is_sparse = min(mask.mean(), np.mean([_get_border(image).mean() for image in mask])) < 0.6
    return bool(images.shape[-1] == 1 and is_sparse and spanning.mean() > 0.9)


def get_resize_function(pictures: str | None) -> Resize:
    """Return the resize function for the mode `pictures` of a dataset or model."""
    functions: dict[str | None, Resize] = {
        "ink": resize_character_image,
        "stretched": resize_with_stretch,
    }
    return functions.get(pictures, resize_with_padding)
