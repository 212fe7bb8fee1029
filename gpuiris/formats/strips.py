"""Image files of normalised irises ("strips") and their masks, as segmenters name them."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.files import PathLike
from gpuiris.core.templates import Array
from gpuiris.formats.blame import blamed
from gpuiris.formats.mask_files import in_mask_folder, possible_masks, unread_mask, with_masks
from gpuiris.formats.paths import InputFile, files_in
from gpuiris.formats.tools.base import grey_image, white_pixels

MIN_ASPECT = 3  # width over height; a photograph of an eye is far squarer
EXTENSIONS = (".png", ".bmp", ".tif", ".tiff", ".jpg", ".jpeg", ".pgm")

# OSIRIS and HDBIF tag the normalised strip and mask, and leave the eye image's mask as `_mask`.
POLAR_STRIP_TAGS = ("_imno", "_im_polar", "_im_polar_mccnet")
POLAR_MASK_TAGS = ("_mano", "_mask_polar", "_mask_polar_mccnet")
STRIP_TAGS = (*POLAR_STRIP_TAGS, "_texture")
MASK_TAGS = (*POLAR_MASK_TAGS, "_mask")


def _endings(tags: Iterable[str]) -> list[str]:
    return [tag + extension for tag in tags for extension in EXTENSIONS]


def find_strips(inputs: Iterable[PathLike]) -> list[InputFile]:
    """Each strip with its mask. If any image is tagged as a strip, the untagged are left out."""
    files = [file for path in inputs for file in files_in(Path(path))]
    tagged_endings = _endings(STRIP_TAGS)
    strips = [file.without(ending) for file in files if (ending := file.ending(tagged_endings))]
    if not strips:
        masks = _endings(MASK_TAGS)
        images = (file for file in files if not file.ending(masks) and not in_mask_folder(file))
        strips = [file.without(ending) for file in images if (ending := file.ending(EXTENSIONS))]
    if not strips:
        raise InputError(f"There is no iris strip ({', '.join(EXTENSIONS)}) among the inputs.")
    polar = any(file.ending(_endings(POLAR_STRIP_TAGS)) for file in strips)
    mask_endings = _endings(POLAR_MASK_TAGS if polar else MASK_TAGS)
    strips = with_masks(strips, files, mask_endings)
    if strips[0].mask is None and not polar:
        for strip, mask in possible_masks(strips, files):
            if "mask" in mask.name.lower():  # NAME_noise.png may well be another strip
                raise unread_mask(strip, mask, f"Name it {strip.stem}_mask{mask.suffix}")
    return strips


def read_strip(file: InputFile) -> tuple[Array, Array]:
    """The grey levels, and which pixels are valid."""
    with blamed(file.path):
        strip = grey_image(file.path)
        height, width = strip.shape
        if width < MIN_ASPECT * height:
            raise InputError(
                f"it is {strip.shape} pixels, not an unrolled iris. Segment and normalise it first."
            )
        if file.mask is None:
            return strip, np.ones(strip.shape, bool)
        return strip, white_pixels(file.mask, (height, width))
