"""How a gallery's rows of code correlate, and whether other codes do so in the same way.

The correlation of every row with every other, at a few lags along the columns, is split into parts
that a wrong layout disturbs in different ways. A sample is measured by its *retention* of each: the
projection of its correlations on the gallery's, which is 1 for the gallery itself and 0 for random
bits. Noise and another camera lower it too, but then no rearrangement of the bits raises it again.
"""

from dataclasses import dataclass

import numpy as np

from gpuiris.core.templates import Array, Templates, count_bits
from gpuiris.formats.fit.layouts import likely_layouts
from gpuiris.formats.texture import correlation, signs

LAGS = (0, 1, 2, 4, 8)
MAX_ROWS, MAX_PLANES = 64, 8  # that are compared, of a taller code
MIN_LINK = 0.12  # a weaker correlation between two rows is left out of the gallery's pattern
MIN_BY_ROW = 0.8  # a weaker BY_ROW part varies with the camera, and is not compared
BATCH_GAIN, RECORD_GAIN = 0.2, 0.4  # of retention, by which undoing a layout proves it
FLAT_ROWS, FLAT_RUN = 16, 48  # equal bits down a column, or along a row, that mark an artefact
SCREEN_LINKS, SCREEN_RETENTION = 6, 0.55

# The parts. ALONG is a row with itself, averaged over the rows, and BY_ROW how each differs from
# that. BYTE_EDGE is the neighbours that lie in different bytes. Between two rows, EVEN is what
# stays when the lag changes sign, as for neighbouring rings, and ODD what changes sign with it, as
# for the real and imaginary part of one filter. The filters fix ODD; the camera changes EVEN.
ALONG, BY_ROW, BYTE_EDGE, EVEN, ODD = range(5)

MIN_TEXTURE = 0.3  # the size of ALONG below which bits are as good as random
# Limits on `_Texture.alternation`, which is 0.02 for USIT's lg and 0.59 for its qsw.
ROWS_ALIKE, ROWS_UNLIKE = 0.12, 0.25
PROFILE_TOLERANCE = 0.13  # between two cameras' ALONG, once scaled to each other
PROFILE_SPREAD = 0.075  # how far ALONG varies from eye to eye


def _size(part: Array) -> float:
    return float(np.linalg.norm(part))


def _without_artefacts(sample: Templates) -> Array:
    """`signs` with zeros where an unmasked eyelid, a reflection or stripes have replaced the
    texture: in long runs of one value, and in columns of one value. They say nothing of the
    encoder."""
    bits = signs(*sample.unpack())
    count, rows, columns = bits.shape
    valid_rows = np.count_nonzero(bits, axis=1, keepdims=True)
    has_one_value = np.abs(bits.sum(axis=1, keepdims=True)) == valid_rows
    is_striped = has_one_value.all(axis=2, keepdims=True) & (rows > 2)
    is_flat_column = has_one_value & ((valid_rows >= FLAT_ROWS) | is_striped)
    whole = columns // FLAT_RUN * FLAT_RUN
    runs = bits[..., :whole].reshape(count, rows, -1, FLAT_RUN)
    bits[..., :whole] *= (np.abs(runs.sum(axis=-1)) < FLAT_RUN).repeat(FLAT_RUN, axis=-1)
    return np.asarray(bits * ~is_flat_column)


def _compared_rows(rows: int) -> Array:
    if rows <= MAX_ROWS:
        return np.arange(rows)
    # OSIRIS stacks planes of 64 rows and HDBIF of 48. Take the same run of rows from each.
    plane = next((size for size in (64, 48) if rows % size == 0), rows // MAX_PLANES)
    starts = np.arange(rows // plane)[:MAX_PLANES] * plane
    return np.asarray(starts[:, None] + np.arange(MAX_ROWS // len(starts))).ravel()


@dataclass(frozen=True)
class _Texture:
    """`links[lag, i, j]` correlates row i with row j that many columns on."""

    links: Array
    parts: list[Array]
    row_bits: float  # valid bits in a row, over all the templates

    @classmethod
    def of(cls, bits: Array) -> "_Texture":
        """From `signs` of (N, rows, columns)."""
        bits = bits[:, _compared_rows(bits.shape[1])]
        count, rows, columns = bits.shape
        wrapped = np.concatenate([bits, bits[..., : LAGS[-1]]], axis=-1).astype(np.float32)
        both = np.concatenate([wrapped, np.abs(wrapped)])  # the signs, and then the masks
        links = np.empty((len(LAGS), rows, rows))
        for index, lag in enumerate(LAGS):
            products = both[..., :columns] @ both[..., lag : lag + columns].transpose(0, 2, 1)
            # Eight is added to each count, so that two rows with few valid bits get a weak link.
            links[index] = products[:count].sum(axis=0) / (products[count:].sum(axis=0) + 8)
        with_itself = np.diagonal(links[1:], axis1=1, axis2=2)
        along = with_itself.mean(axis=1)
        byte_edge = np.array([correlation(bits[..., 7:-1:8], bits[..., 8::8])])
        upper, lower = np.triu_indices(rows, 1)
        forward, backward = links[:, upper, lower], links[:, lower, upper]
        parts = [along, with_itself - along[:, None], byte_edge, (forward + backward) / 2]
        return cls(links, [*parts, (forward - backward) / 2], np.count_nonzero(bits) / rows)

    @property
    def alternation(self) -> float:
        """How far ALONG differs between even and odd rows, relative to its size. It is zero for
        two parts of one filter, whatever the eye or the camera, and not for two filters."""
        by_row = self.parts[BY_ROW][:, : self.links.shape[1] // 2 * 2]
        difference = (by_row[:, ::2] - by_row[:, 1::2]).sum(axis=1) / max(by_row.shape[1] // 2, 1)
        return _size(difference) / max(_size(self.parts[ALONG]), MIN_TEXTURE)

    def link_error(self, run_length: float) -> float:
        """The standard error of one link, if each `run_length` columns are one independent draw."""
        return float(np.sqrt(run_length / max(self.row_bits, 1)))


class UsualCodes:
    def __init__(self, sample: Templates) -> None:
        self._geometry = sample.geometry
        self._texture = texture = _Texture.of(_without_artefacts(sample))
        # The sum of the squared autocorrelation, with each lag standing for those around it.
        self._run_length = 1 + 2 * float(texture.parts[ALONG] ** 2 @ [1, 1.5, 3, 8])
        error = texture.link_error(self._run_length)
        if texture.parts[EVEN].size:
            # Several captures of one eye count for less than as many eyes, so the error may be
            # larger. Most pairs of rows are unrelated, so their typical link measures it.
            measured = 2 * np.median(np.abs(texture.parts[EVEN]))
            error = float(np.clip(measured, error, error * np.sqrt(len(sample))))
        self._patterns = [
            np.where(np.abs(part) > MIN_LINK + 2 * error, part, 0) for part in texture.parts
        ]
        self._sizes = np.array([_size(pattern) for pattern in self._patterns])
        if self._sizes[BY_ROW] < MIN_BY_ROW:
            self._sizes[BY_ROW] = 0
        self._screen_links = self._strongest_links(MIN_LINK + 4 * error)

    def _strongest_links(self, least: float) -> list[tuple[int, int, int, float]]:
        """The links that `suspects` tests, as (lag, row, other row, correlation).

        ODD links are preferred, as they do not depend on the camera. A lag of 8 is left out, as
        it does not show the order of the bits in a byte.
        """
        links, rows = self._texture.links[:-1], _compared_rows(self._geometry.rows)
        odd = np.abs(links - links.transpose(0, 2, 1)) / 2
        strength = odd if odd.max() > least else np.abs(links) * ~np.eye(len(rows), dtype=bool)
        strength = np.triu(strength)
        strongest: list[tuple[int, int, int, float]] = []
        # The first rows are the least masked; each gives its best link.
        for row in np.flatnonzero(strength.max(axis=(0, 2)) > max(least, 0.7 * strength.max())):
            lag, other = np.unravel_index(strength[:, row].argmax(), strength[:, row].shape)
            strongest.append((LAGS[lag], int(rows[row]), int(rows[other]), links[lag, row, other]))
        return strongest[:SCREEN_LINKS]

    def suspects(self, templates: Templates) -> Array:
        """The rows that lack the gallery's strongest links, worst first. Takes a microsecond or
        two a record, so that `wrong_layout` need only see these."""
        expected, found = np.zeros((2, len(templates)))

        def moved(packed: Array, lag: int) -> Array:
            return np.asarray(packed[:, :-1] << lag | packed[:, 1:] >> (8 - lag))

        codes, masks = templates.codes, templates.masks
        for lag, row, other, strength in self._screen_links:
            valid = masks[:, row, :-1] & moved(masks[:, other], lag)
            differing = valid & (codes[:, row, :-1] ^ moved(codes[:, other], lag))
            valid_bits = count_bits(valid)
            expected += valid_bits * abs(strength)
            found += (valid_bits - 2 * count_bits(differing)) * np.sign(strength)
        shortfall = SCREEN_RETENTION * expected - found
        rows = np.flatnonzero(shortfall > 0)
        return rows[np.argsort(-shortfall[rows], kind="stable")]

    def _retention(self, texture: _Texture) -> Array:
        """For each part, up to 1. It is 1 for a part that the gallery does not have."""
        pairs = zip(texture.parts, self._patterns, strict=True)
        projections = np.array([(part * pattern).sum() for part, pattern in pairs])
        retention = projections / np.maximum(self._sizes, 1e-9) ** 2
        return np.where(self._sizes > 0, np.minimum(retention, 1), 1)

    def _retention_error(self, texture: _Texture) -> Array:
        # The links of one pair of rows at neighbouring lags rise and fall together.
        errors = np.full(5, 1.5 * texture.link_error(self._run_length))
        errors[ALONG] /= np.sqrt(texture.links.shape[1])
        errors[BYTE_EDGE] = np.sqrt(8 / max(texture.row_bits * texture.links.shape[1], 1))
        return np.asarray(errors / np.maximum(self._sizes, 1e-9))

    def wrong_layout(self, sample: Templates) -> str | None:
        """The fault, if undoing it clearly brings back something that the sample lacks."""
        bits = signs(*sample.unpack())
        texture = _Texture.of(bits)
        as_given, error = self._retention(texture), self._retention_error(texture)
        least_gain = np.maximum(BATCH_GAIN if len(sample) > 1 else RECORD_GAIN, 5 * error)
        if (as_given + least_gain > 1).all():
            return None
        # A few templates are enough to rank the layouts.
        few = bits[:: -(-len(bits) // 4)]
        weights = np.minimum(1 / error, 10) * (self._sizes > 0)
        layouts = likely_layouts(self._geometry)
        scores = np.array(
            [self._retention(_Texture.of(layout.undo(few))) @ weights for layout in layouts]
        )
        best = layouts[scores.argmax()]
        undone = self._retention(_Texture.of(best.undo(bits)))
        gain = undone - as_given
        regained = (gain > least_gain) & (undone > np.maximum(0.3 * undone[ALONG], 5 * error))
        if best.reorders_bands:
            regained[EVEN] = False  # which rings correlate most depends on the camera
        lost = gain < -np.maximum(0.2, 2 * error)
        # Rearranging an artefact may improve one part by chance, but never restores ODD.
        still_lacking = undone[ODD] < max(0.15, 0.4 * undone[ALONG])
        if not regained.any() or lost.any() or still_lacking:
            return None
        alike = np.flatnonzero(scores > scores.max() - 0.1 * weights.sum())
        ranked = sorted(alike, key=lambda index: -scores[index])
        return ", or ".join(list(dict.fromkeys(layouts[index].fault for index in ranked))[:3])

    def _has_another_profile(self, texture: _Texture) -> bool:
        # Noise shrinks a whole profile by one factor, so only its shape is compared.
        weak, strong = sorted((texture.parts[ALONG], self._texture.parts[ALONG]), key=_size)
        scale = max(0.0, float(weak @ strong)) / max(float(strong @ strong), 1e-9)
        templates = np.array([texture.row_bits, self._texture.row_bits]) / self._geometry.columns
        eyes = np.minimum(templates, templates**0.85)  # some are captures of one eye
        error = PROFILE_SPREAD * np.sqrt((1 / np.maximum(eyes, 1e-6)).sum())
        return bool(np.abs(weak - scale * strong).max() > PROFILE_TOLERANCE + 3 * error)

    def _has_other_filters(self, texture: _Texture) -> bool:
        """True if even and odd rows are alike in one of the two, and clearly not in the other."""
        alike, unlike = sorted((texture, self._texture), key=lambda each: each.alternation)
        weakest = min(_size(alike.parts[ALONG]), _size(unlike.parts[ALONG]))
        if weakest < MIN_TEXTURE:
            return False
        link_error = max(alike.link_error(self._run_length), unlike.link_error(self._run_length))
        error = link_error / np.sqrt(texture.links.shape[1]) / weakest
        return bool(alike.alternation < ROWS_ALIKE and unlike.alternation > ROWS_UNLIKE + 5 * error)

    def _has_other_links(self, texture: _Texture) -> bool:
        retention = self._retention(texture)
        at_most = retention + 4 * self._retention_error(texture)
        left_by_noise = retention[ALONG] if self._sizes[ALONG] else 0
        if left_by_noise < 0.3:
            return False
        return bool(at_most[ODD] < 0.3 * left_by_noise or at_most[EVEN] < 0.1 * left_by_noise)

    def other_encoder(self, sample: Templates) -> str | None:
        """Any clear sign that a sample is from another encoder, or in an unknown layout."""
        texture = _Texture.of(_without_artefacts(sample))
        if self._has_another_profile(texture):
            given, usual = (
                each.parts[ALONG].round(2).tolist() for each in (texture, self._texture)
            )
            return f"bits 1, 2, 4 and 8 columns apart correlate by {given}, against {usual}"
        if self._has_other_filters(texture):
            return "even and odd rows come from other filters"
        if self._has_other_links(texture):
            return "the rows are related to each other in another way"
        return None
