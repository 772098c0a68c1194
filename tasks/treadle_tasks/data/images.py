"""Bringing a picture to a model's size and channels, the same way wherever it is needed."""

import numpy as np
from PIL import Image

from treadle_tasks.data.formats import Array

Shape = tuple[int, int, int]
"""Height, width and channels."""


def fit_image(image: Image.Image, shape: Shape) -> Array:
    """An 8-bit grey or RGB image, stretched to `shape`."""
    height, width, channels = shape
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=3)
    return np.asarray(image).reshape(shape)


def as_image(pixels: Array) -> Image.Image:
    """One prepared sample as an image."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def fit_images(pixels: Array, shape: Shape) -> Array:
    """A batch of decoded images in `shape`."""
    if pixels.shape[1:] == shape:
        return pixels
    return np.stack([fit_image(as_image(sample), shape) for sample in pixels])
