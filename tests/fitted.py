"""Methods that are fitted to a gallery of given templates, without a verb around them."""

from functools import cache

from helpers import people

import gpuiris
from bench.galleries import write_gallery
from gpuiris.backends import choose
from gpuiris.core.scores import Scoring
from gpuiris.core.templates import Templates
from gpuiris.methods.base import Goal
from gpuiris.search.setup import Setup

STANDARD = {"rows": 20, "columns": 512, "rotation": 8}
CPU = choose("cpu")[0]


@cache
def eyes(count, **options):
    """Tests share the result, so they must not change it."""
    arrays = people(count, **{"duplicates": 0, **options})
    return Templates.pack(arrays["codes"], arrays["masks"])


def setup_on(method, folder, templates, threshold, max_shift=16, normalised=True, **options):
    """With no calibration or checks of the input, which would take most of the time."""
    write_gallery(folder, templates, len(templates))
    gallery = gpuiris.Gallery(folder)
    goal = Goal(Scoring(gallery.geometry, max_shift, normalised), threshold)
    return Setup(gallery, None, CPU, "", None, goal, method.fit(gallery, CPU, goal, options))
