"""Which observations are images, and the order of their axes."""

import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Shaped

LAYOUTS = ("auto", "channels_last", "frames_first")
_MIN_SIDE = 3
_MAX_SMALL_SIDE = 16


def has_leading_frames(shape: tuple[int, ...], layout: str = "auto") -> bool:
    """Return whether the first axis of an image counts its frames or channels."""
    if len(shape) == 3 and layout == "auto":
        return 2 * shape[0] <= min(shape[1:])
    return len(shape) == 4 or (len(shape) == 3 and layout == "frames_first")


def get_image_shape(shape: tuple[int, ...], layout: str = "auto") -> tuple[int, int, int] | None:
    """Return the (height, width, channels) of an array of `shape`; None if it is no image.

    Args:
        shape: (height, width), with an optional leading frame axis and trailing channel axis.
            Without either, both sides must exceed 16.
        layout: One of `LAYOUTS`, which selects the meaning of three axes.
    """
    if not (2 <= len(shape) <= 4 and all(shape)):
        return None
    height, width = shape[1:3] if has_leading_frames(shape, layout) else shape[:2]
    if min(height, width) < (_MAX_SMALL_SIDE + 1 if len(shape) == 2 else _MIN_SIDE):
        return None
    return height, width, math.prod(shape) // (height * width)


def is_image(space: Any) -> bool:
    """Return whether `space` holds images. A matrix that is not uint8 may be stacked vectors."""
    return bool(get_image_shape(space.shape)) and (len(space.shape) > 2 or space.dtype == "uint8")


def is_large_image(space: Any) -> bool:
    """Return whether `space` holds images with a side above 16 pixels."""
    shape = get_image_shape(space.shape) if is_image(space) else None
    return shape is not None and max(shape[:2]) > _MAX_SMALL_SIDE


def to_channels_last(
    image: Shaped[Array, "..."], layout: str = "auto"
) -> Shaped[Array, "height width channels"]:
    """Merge the frames of `image`, if any, into its last axis."""
    if has_leading_frames(image.shape, layout):
        image = jnp.moveaxis(image, 0, 2)
    return image.reshape(*image.shape[:2], -1)
