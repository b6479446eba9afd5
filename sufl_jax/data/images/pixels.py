"""Operations on decoded pixels `[H, W, C]` that several image formats use."""

import numpy as np
from jaxtyping import Shaped
from PIL import Image

Pixels = Shaped[np.ndarray, "H W C"]
LUMA = np.array([0.299, 0.587, 0.114])


def apply_orientation(pixels: Pixels, orientation: int) -> Pixels:
    """Transpose and flip `pixels` according to the EXIF or TIFF `orientation` tag, 1 to 8."""
    pixels = pixels.swapaxes(0, 1) if is_transposed(orientation) else pixels
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[::rows, ::columns]


def is_transposed(orientation: int) -> bool:
    """Return whether `orientation` stores height and width swapped."""
    return orientation in (5, 6, 7, 8)


def composite_on_white(
    color: Pixels, opacity: Shaped[np.ndarray, "H W 1"], white: float, premultiplied: bool = False
) -> Pixels:
    """Alpha-composite `color` over a `white` background, with `opacity` in 0..1."""
    blended = (color if premultiplied else color * opacity) + white * (1 - opacity)
    blended = blended if color.dtype.kind == "f" else blended.round().clip(max=white)
    return blended.astype(color.dtype)


def get_bit_depth(pixels: Pixels) -> str:
    """Return the bit depth name of `pixels`; 8 and 16 bits share one, due to `scale_to_bytes`."""
    if pixels.dtype.kind == "f":
        return "float"
    return "8- or 16-bit" if pixels.itemsize <= 2 else f"{8 * pixels.itemsize}-bit"


def scale_to_bytes(pixels: Pixels) -> Pixels:
    """Return uint8 `pixels` unchanged, and others as floats; divide multibyte integers by 257."""
    if pixels.dtype == np.uint8:
        return pixels
    values = pixels.astype(np.result_type(pixels, np.float32))
    return values / 257 if pixels.dtype.kind != "f" and pixels.itemsize > 1 else values


def convert_to_gray(color: Shaped[np.ndarray, "H W 3"]) -> Shaped[np.ndarray, "H W 1"]:
    """Return the luma of `color`, with Pillow's ITU-R 601 weights."""
    if color.dtype == np.uint8:
        return np.asarray(Image.fromarray(color).convert("L"))[..., None]
    return (color @ LUMA).astype(color.dtype)[..., None]
