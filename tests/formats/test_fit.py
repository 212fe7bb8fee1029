"""Templates in a wrong layout are refused with the cause, and all that are right pass."""

from functools import cache

import numpy as np
import pytest
from helpers import people

import gpuiris
from gpuiris.core.errors import InputError
from gpuiris.formats.intake import InputOptions, Intake


@cache
def synthetic(count=200, rows=20, columns=512, **options):
    arrays = people(count, rows=rows, columns=columns, **options)
    return {name: arrays[name] for name in ("codes", "masks")}


def changed(arrays, change):
    return {name: change(bits) for name, bits in arrays.items()}


def rows_of(arrays, rows):
    return changed(arrays, lambda bits: bits[rows])


def misfits(gallery, *inputs, **options):
    intake = Intake(inputs, gallery, InputOptions(**options))
    for _ in intake.read(0):
        pass
    return intake.misfits


def enrolled(folder, arrays):
    gpuiris.enroll(folder / "g", arrays)
    return gpuiris.Gallery(folder / "g")


@pytest.fixture(scope="module")
def gallery(tmp_path_factory):
    return enrolled(tmp_path_factory.mktemp("fit"), synthetic())


def in_groups(*shape):
    """Reverses the first of these axes, into which each row is split."""
    return lambda bits: np.flip(bits.reshape(-1, *shape), 1).reshape(bits.shape)


# Each wrong layout, with words of the cause that is given for it.
BY_THEMSELVES = {
    "least significant bit first": in_groups(8),
    "bytes of each 64-bit word": in_groups(8, 8),
    "is column-major": lambda bits: bits.transpose(0, 2, 1).reshape(bits.shape),
    "reshaped column-major": lambda bits: bits.reshape(len(bits), -1, bits.shape[1]).mT,
}
IN_EACH_RECORD = BY_THEMSELVES | {
    "rows are in reverse order": lambda bits: bits[:, ::-1],
    "columns run the other way": lambda bits: bits[..., ::-1],
    "real and imaginary rows are swapped": lambda bits: bits[:, np.arange(bits.shape[1]) ^ 1],
    "grouped in another way": lambda bits: np.hstack([bits[:, ::2], bits[:, 1::2]]),
}
IN_THE_MASKS = {
    "from the outside in": lambda bits: bits[:, np.arange(20).reshape(10, 2)[::-1].ravel()],
    "roll them by about 384": lambda bits: np.roll(bits, 128, axis=-1),
}


@pytest.mark.parametrize("cause", IN_EACH_RECORD | IN_THE_MASKS)
def test_a_batch_in_a_wrong_layout_is_refused(cause, gallery):
    batch = changed(synthetic(20, seed=1), (IN_EACH_RECORD | IN_THE_MASKS)[cause])
    with pytest.raises(InputError, match=f"does not fit the gallery.*{cause}"):
        misfits(gallery, batch)
    with pytest.raises(InputError, match=cause):
        misfits(gallery, *(rows_of(batch, row) for row in range(20)))
    assert misfits(gallery, batch, allow_mismatch=True) == []


@pytest.mark.parametrize("cause", IN_EACH_RECORD)
def test_one_record_in_a_wrong_layout_is_listed(cause, gallery):
    good = synthetic(20, seed=1)
    bad = changed(rows_of(good, slice(1)), IN_EACH_RECORD[cause])
    ((name, said),) = misfits(gallery, bad)
    assert name == "0" and cause in said
    assert [name for name, _ in misfits(gallery, rows_of(good, slice(3)), bad)] == ["3"]
    if "64-bit" not in cause:
        among_many = {name: np.concatenate([good[name], bad[name]]) for name in good}
        assert [name for name, _ in misfits(gallery, among_many)] == ["20"]


def test_an_input_that_changes_its_layout_halfway_is_refused():
    good = synthetic(20)
    bad = changed(synthetic(20, seed=1), IN_EACH_RECORD["real and imaginary rows are swapped"])
    with pytest.raises(InputError, match=r"8 or more records, such as '[23][0-9]'"):
        misfits(None, {name: np.concatenate([good[name], bad[name]]) for name in good})


def test_what_texture_cannot_show_is_found_by_trial(gallery):
    mates, others = (
        rows_of(synthetic(**o), slice(30))["codes"] for o in ({"visit": 1}, {"seed": 1})
    )
    for cause, change in (IN_THE_MASKS | {"codes are inverted": np.invert}).items():
        with pytest.raises(InputError, match=cause.replace("384", "3[789]")):
            misfits(gallery, change(mates))
        assert misfits(gallery, change(others)) == []
    # These few are for `admit` to find.
    assert misfits(gallery, np.roll(mates, 256, -1)) == []


@pytest.mark.parametrize("verb", [gpuiris.identify, gpuiris.admit])
def test_inverted_codes_are_found_in_a_gallery_too_large_for_the_trial(verb, gallery, monkeypatch):
    monkeypatch.setattr("gpuiris.formats.fit.orientation.MAX_TRIED_GALLERY", 100)
    monkeypatch.setattr("gpuiris.search.inversion.TRIED_RECORDS", 100)
    options = {"threshold": 0.36} | ({"dry_run": True} if verb is gpuiris.admit else {})
    # Only four of the twenty are enrolled.
    mates, others = rows_of(synthetic(visit=1), slice(4)), rows_of(synthetic(20, seed=1), slice(16))
    batch = {name: np.concatenate([mates[name], others[name]]) for name in mates}
    inverted = batch | {"codes": ~batch["codes"]}
    with pytest.raises(InputError, match=r"codes are inverted\. Of 20 that were tried, 4 match"):
        verb(gallery.path, inverted, **options)
    verb(gallery.path, inverted, allow_mismatch=True, **options)
    verb(gallery.path, others, **options)


def sharing_a_pattern(arrays):
    """As real irises do: one bit in ten follows a pattern that is the same for everybody."""
    pattern = synthetic(1, seed=9)["codes"]
    follows = np.random.default_rng(len(arrays["codes"])).random(arrays["codes"].shape) < 0.1
    return np.where(follows, pattern, arrays["codes"])


def test_the_mean_code_shows_sign_and_angle_with_nobody_enrolled(tmp_path):
    first, batch = sharing_a_pattern(synthetic()), sharing_a_pattern(synthetic(40, seed=1))
    gallery = enrolled(tmp_path, first)
    faults = IN_THE_MASKS | {
        "codes are inverted": np.invert,
        "roll them by about 256": lambda bits: np.roll(bits, 256, -1),
        "inverted, and the columns start": lambda bits: np.roll(~bits, 100, -1),
    }
    for cause, change in faults.items():
        for reference, inputs in ((gallery, []), (None, [first])):
            with pytest.raises(InputError, match=cause):
                misfits(reference, *inputs, change(batch))
    says_nothing = [synthetic(8, seed=1)] * 5
    with pytest.raises(InputError, match="codes are inverted"):
        misfits(gallery, *says_nothing, ~batch)
    for right in (batch, np.roll(batch, 30, -1), synthetic(40, seed=1), batch[:1].repeat(40, 0)):
        assert misfits(gallery, right) == []


def test_inverted_masks(gallery):
    good = synthetic(20, seed=1)
    inverted = good | {"masks": ~good["masks"]}
    zero_filled = inverted | {"codes": good["codes"] & good["masks"]}
    for reference in (gallery, None):
        for batch in (inverted, zero_filled):
            with pytest.raises(InputError, match="masks look inverted"):
                misfits(reference, batch, skip_bad=True)
    assert "masks look inverted" in misfits(gallery, rows_of(inverted, 0))[0][1]
    with pytest.raises(InputError, match="masks look inverted"):
        misfits(None, rows_of(inverted, 0))
    with pytest.raises(InputError, match="look swapped"):
        misfits(None, {"codes": good["masks"], "masks": good["codes"]})


def test_masks_that_are_truly_small(tmp_path):
    def squinting(seed):
        random = np.random.default_rng(seed)
        height = (0.4 + 0.06 * (np.arange(20) // 2))[:, None] * np.sin(np.arange(512) * np.pi / 256)
        upper, lower = random.uniform(0.1, 0.6, (2, 40, 1, 1))
        return synthetic(40, seed=seed) | {"masks": (height < upper) & (height > -lower)}

    assert squinting(0)["masks"].mean() < 0.42
    gallery, batch = enrolled(tmp_path, squinting(0)), squinting(1)
    for right in (batch, rows_of(batch, slice(1)), synthetic(20, seed=1)):
        assert misfits(gallery, right) == []
    with pytest.raises(InputError, match="masks look inverted"):
        misfits(gallery, batch | {"masks": ~batch["masks"]})


@pytest.mark.parametrize("count", [20, 100])
def test_frames_of_a_turning_eye_are_not_transposed(count):
    random = np.random.default_rng(0)
    texture = random.normal(size=(64, 256))
    eye = texture + 0.6 * np.roll(texture, 1, -1) > 0
    turns = np.linspace(-count // 6, count // 6, count).round().astype(int)
    frames = np.stack([np.roll(eye, turn, -1) for turn in turns])
    assert misfits(None, frames ^ (random.random(frames.shape) < 0.08)) == []


def test_other_encoders(gallery):
    codes = synthetic(20, seed=1)["codes"]
    finer = np.tile(codes[..., ::2], 2)
    two_filters = np.where(np.arange(20)[:, None] % 2, finer, codes)
    shuffled = codes[:, np.random.default_rng(0).permutation(20)]
    for other in (finer, two_filters, shuffled):
        with pytest.raises(InputError, match="another encoder"):
            misfits(gallery, other)
    assert len(misfits(gallery, two_filters[0])) == 1


@pytest.mark.parametrize("cause", BY_THEMSELVES)
def test_the_first_input_is_checked_by_itself(cause):
    for count in (1, 20):
        with pytest.raises(InputError, match=cause):
            misfits(None, changed(rows_of(synthetic(), slice(count)), BY_THEMSELVES[cause]))


@pytest.mark.parametrize("count", [8, 200])
@pytest.mark.parametrize("axes", [(0, 2, 1), (2, 1, 0), (1, 2, 0)])
def test_axes_in_another_order(axes, count, gallery):
    arrays = changed(rows_of(synthetic(), slice(count)), lambda bits: bits.transpose(axes))
    for reference in (None, gallery):
        with pytest.raises(InputError, match=r"axes must be \(N, rows, columns\)"):
            misfits(reference, arrays)


def test_compare_warns_of_inverted_masks(caplog):
    first, second = (rows_of(synthetic(), row) for row in (0, 1))
    gpuiris.compare(first, second)
    assert not caplog.text
    gpuiris.compare(first, second | {"masks": ~second["masks"]})
    assert "masks look inverted" in caplog.text


def test_a_flat_list_is_not_one_template():
    for count, rows in ((200, 8), (50, 4), (10, 2)):
        flat = synthetic(count, rows=rows, columns=128)["codes"].reshape(count, -1)
        for given in ([flat], [list(flat)], [flat, flat]):
            with pytest.raises(InputError, match="list of flattened codes"):
                misfits(None, *given)
    assert misfits(None, synthetic(1, rows=16, columns=128)["codes"][0]) == []
    assert misfits(None, synthetic(1, rows=96, columns=1024)["codes"][0]) == []


@pytest.mark.parametrize(("rows", "columns"), [(20, 512), (16, 128), (7, 122), (2, 1024)])
def test_what_is_right_passes(rows, columns, tmp_path):
    def made(**options):
        return synthetic(60, rows=rows, columns=columns, **options)

    random, clean = np.random.default_rng(0), made(seed=1)
    shape = clean["codes"].shape
    gallery = enrolled(tmp_path, made())
    for batch in (
        clean,
        made(seed=2, hard=True),
        made(seed=3, captures=30),
        rows_of(clean, np.zeros(60, int)),
        {"codes": clean["codes"]},
        clean | {"codes": clean["codes"] ^ (random.random(shape) < 0.2)},
        clean | {"masks": clean["masks"] & (random.random(shape) < 0.35)},
        clean | {"masks": clean["masks"] & (np.arange(columns) < columns // 3)},
        {"codes": random.random(shape) < 0.5, "masks": random.random(shape) < 0.8},
    ):
        for reference in (gallery, None):
            for chosen in (slice(None), slice(8), slice(10, 15), slice(20, 21)):
                assert misfits(reference, rows_of(batch, chosen)) == []


@pytest.mark.parametrize("artefact", ["eyelid", "stripes", "lens"])
def test_artefacts_are_no_wrong_layout(artefact, gallery):
    spoiled = changed(synthetic(seed=1), np.copy)
    codes = spoiled["codes"][:40]
    if artefact == "eyelid":
        codes[..., 50:200], spoiled["masks"][:40, :, 50:200] = False, True
    elif artefact == "stripes":
        codes[:] = np.arange(512) // 16 % 2
    else:
        codes[:, 10:] = spoiled["codes"][-1, 10:]
    for reference in (gallery, None):
        for chosen in (slice(None), slice(40), slice(3)):
            assert misfits(reference, rows_of(spoiled, chosen)) == []


def test_planes_in_another_order(tmp_path):
    def by_part(arrays, order):  # as OSIRIS: a plane of real bits, and one of imaginary bits
        return np.hstack([arrays["codes"][:, part::2] for part in order])

    gallery = enrolled(tmp_path, by_part(synthetic(20, rows=128, columns=256), (0, 1)))
    others = synthetic(8, rows=128, columns=256, seed=1)
    assert misfits(gallery, by_part(others, (0, 1))) == []
    with pytest.raises(InputError, match="halves of the rows are swapped"):
        misfits(gallery, by_part(others, (1, 0)))


def test_real_templates(iitd, tmp_path):
    with np.load(iitd) as file:
        arrays = {name: file[name].astype(bool) for name in ("codes", "masks")}
    gallery = enrolled(tmp_path, rows_of(arrays, slice(300)))
    assert misfits(gallery, arrays) == []
    for first in (400, 900, 1400, 1900):
        assert misfits(gallery, rows_of(arrays, slice(first, first + 70, 10))) == []
    batch = rows_of(arrays, slice(500, 700, 10))
    changes = dict(IN_EACH_RECORD)
    if "open-iris" in iitd.name:
        changes["real and imaginary rows are swapped"] = lambda bits: bits[:, np.arange(64) ^ 16]
    for cause, change in changes.items():
        with pytest.raises(InputError, match=cause):
            misfits(gallery, changed(batch, change))
        assert len(misfits(gallery, changed(rows_of(batch, slice(1)), change))) == 1, cause
    strangers = rows_of(arrays, slice(1000, None, 19))
    with pytest.raises(InputError, match="codes are inverted"):
        misfits(gallery, strangers | {"codes": ~strangers["codes"]})
    with pytest.raises(InputError, match="another angle"):
        misfits(gallery, changed(strangers, lambda bits: np.roll(bits, bits.shape[2] // 2, -1)))
    for bad in (batch | {"masks": ~batch["masks"]}, changed(batch, in_groups(8))):
        with pytest.raises(InputError, match=r"look inverted|least significant"):
            misfits(None, bad)
