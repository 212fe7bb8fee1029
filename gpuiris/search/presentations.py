"""The ways in which an eye can be presented to evade a search.

A pair that matches in another way than upright says so in its shift, which is `WAY_STEP` times the
way's index more than the true one. So such pairs are stored like any others. Swapping a pair
negates its shift, and a negative way therefore means that the gallery's side was presented.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, Templates
from gpuiris.gallery import Gallery
from gpuiris.search.artefacts import Fetch
from gpuiris.signals.mirrors import RECOGNITION_SAMPLE, mirrored, recognise

WAYS = ("upright", "upside down", "mirrored", "mirrored and upside down")
UPSIDE_DOWN, MIRRORED = 1, 2  # the bits of a way's index
WAY_STEP = 1 << 16  # far above any true shift


def signed_ways(hits: Hits) -> Array:
    ways: Array = (hits.shift + WAY_STEP // 2) // WAY_STEP
    return ways


def with_ways(hits: Hits, ways: Array | int) -> Hits:
    return replace(hits, shift=(hits.shift + WAY_STEP * ways).astype(np.int32))


def without_ways(hits: Hits) -> Hits:
    return with_ways(hits, -signed_ways(hits))


def way_names(hits: Hits) -> Array:
    """Empty for upright."""
    names: Array = np.array(["", *WAYS[1:]], "S")[np.abs(signed_ways(hits))]
    return names


def as_views(hits: Hits) -> Hits:
    """The same pairs with their true shifts, between *views*: records as they were presented.
    The number of a view is its record's times `len(WAYS)`, plus the way."""
    ways = signed_ways(hits)
    return replace(
        without_ways(hits),
        probe=len(WAYS) * hits.probe + np.maximum(ways, 0),
        gallery=len(WAYS) * hits.gallery + np.maximum(-ways, 0),
    )


@dataclass(frozen=True)
class Presenter:
    """`mirror` names the encoder, if its mirror is known."""

    mirror: str | None = None

    @classmethod
    def for_gallery(cls, gallery: Gallery, encoder: str | None) -> Self:
        sample = gallery.sample(RECOGNITION_SAMPLE)
        encoder = encoder or recognise(sample)
        return cls(encoder if encoder and mirrored(sample[:1], encoder) is not None else None)

    @property
    def ways(self) -> tuple[str, ...]:
        return WAYS if self.mirror else WAYS[:MIRRORED]

    def presented(self, templates: Templates, way: int) -> Templates:
        if way & MIRRORED:
            templates = mirrored(templates, self.mirror) or templates
        return templates.rotated(templates.columns // 2) if way & UPSIDE_DOWN else templates

    def in_ways(self, templates: Templates, first_way: int = 0) -> Templates:
        """All the templates in one way, then all in the next, and so on."""
        ways = range(first_way, len(self.ways))
        return Templates.join([self.presented(templates, way) for way in ways])

    def views(self, fetch: Fetch) -> Fetch:
        """Gives the templates of views, where `fetch` gives those of records."""

        def fetch_views(views: Array) -> Templates:
            numbers, ways = np.divmod(views, len(WAYS))
            templates = fetch(numbers)
            if not ways.any():
                return templates
            codes, masks = np.array(templates.codes), np.array(templates.masks)
            for way in np.unique(ways[ways > 0]).tolist():
                presented = self.presented(templates[ways == way], way)
                codes[ways == way], masks[ways == way] = presented.codes, presented.masks
            return Templates(codes, masks, templates.columns)

        return fetch_views
