"""From a picture as cameras and editors save it to upright 8-bit pixels."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from treadle_tasks.data import Array
from treadle_tasks.data.hashing import hash_bytes
from treadle_tasks.data.images import Shape, fit_image
from treadle_tasks.errors import DataError
from treadle_tasks.readers.images.collection import pixel_identity

MAX_PIXELS = 120_000_000
ENDINGS = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")

warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS is the limit


def shape_of(image: Image.Image) -> Shape:
    """An image's height, width and channels, from its header."""
    is_grey = image.mode != "P" and Image.getmodebase(image.mode) == "L"
    return image.height, image.width, 1 if is_grey else 3


def read_shapes(paths: list[Path]) -> list[Shape]:
    """The shapes of some files. It also refuses oversized ones before any is decoded."""
    shapes = []
    for path in paths:
        with _opened(path, path) as image:
            shapes.append(shape_of(image))
    return shapes


def decode_files(paths: list[Path], shape: Shape) -> tuple[Array, Array]:
    """The pixels and identities of some files."""
    pixels = np.empty((len(paths), *shape), np.uint8)
    identities = np.empty(len(paths), np.uint64)
    for index, path in enumerate(paths):
        file = io.BytesIO(path.read_bytes())
        with _opened(path, file) as image:
            if image.format in ("JPEG", "MPO"):
                # Decoding at a fraction of the size is several times faster, so the identity
                # is that of the compressed pixels, which start where the header's reader stopped.
                identity = hash_bytes(file.read())
                image.draft(None, (2 * max(shape[:2]),) * 2)
                pixels[index], identities[index] = fit_image(plain(image), shape), identity
            else:
                pixels[index], identities[index] = decode_image(image, shape)
    return pixels, identities


def decode_image(image: Image.Image, shape: Shape) -> tuple[Array, int]:
    """The pixels and identity of an image in memory."""
    image = plain(image)
    return fit_image(image, shape), pixel_identity(np.asarray(image))


def plain(image: Image.Image) -> Image.Image:
    """Upright, in 8-bit grey or RGB, with transparent parts on white."""
    ImageOps.exif_transpose(image, in_place=True)
    mode = "L" if shape_of(image)[2] == 1 else "RGB"
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


@contextlib.contextmanager
def _opened(path: Path, file: Path | io.BytesIO) -> Iterator[Image.Image]:
    try:
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.mode == "F":
                raise ValueError("its pixels are floating-point numbers, with no fixed range")
            yield image
    except Image.DecompressionBombError:
        raise DataError(
            f"{path} is past the limit of {MAX_PIXELS:,} pixels. Shrink it or remove it."
        ) from None
    except (OSError, ValueError, SyntaxError) as error:
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise DataError(
            f"{path} cannot be read as an image: {cause}. Replace it or remove it."
        ) from None
