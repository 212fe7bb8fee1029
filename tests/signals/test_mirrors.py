import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import gpuiris
from gpuiris.core.templates import Templates
from gpuiris.signals.encoders import encode_strip
from gpuiris.signals.mirrors import mirrored, recognise


def encoded(strip, valid, encoder):
    code, mask = encode_strip(strip, valid, encoder)
    return Templates(code[None], mask[None], 512)


@pytest.mark.parametrize("encoder", ["lg", "qsw"])
def test_it_is_the_code_of_the_mirrored_strip(encoder):
    strip = 128 + 200 * gaussian_filter(np.random.default_rng(0).normal(size=(64, 512)), 2)
    valid = np.ones(strip.shape, bool)
    valid[30:, 70:150] = False
    in_mirror = [np.roll(image[:, ::-1], 256, axis=1) for image in (strip, valid)]
    true_code, true_mask = encoded(*in_mirror, encoder).unpack()
    code, mask = mirrored(encoded(strip, valid, encoder), f"gpuiris-{encoder}").unpack()
    assert (mask == true_mask).all() and (code == true_code)[mask].all()


@pytest.mark.parametrize(("name", "width"), [("iris-mpc", 200), ("open-iris v2.0", 256)])
def test_open_iris_and_iris_mpc(name, width):
    codes, masks = np.random.default_rng(0).random((2, 3, 64, width)) < 0.5
    new_codes, new_masks = mirrored(Templates.pack(codes, masks), name).unpack()
    for column, target in ((0, width // 2 - 1), (width // 2, width - 1), (width // 2 - 1, 0)):
        assert (new_masks[..., target] == masks[..., column]).all()
        inverted = (new_codes[..., target] != codes[..., column]).all(axis=0)
        assert np.flatnonzero(inverted).tolist() == [*range(16, 32), *range(48, 64)]


@pytest.mark.parametrize("options", [{}, {"hard": True}, {"rows": 7, "columns": 122}])
def test_synthetic_templates_are_recognised_and_keep_their_texture(options):
    arrays = gpuiris.synth(count=20, **options)
    templates = Templates(arrays["codes"], arrays["masks"], int(arrays["columns"]))
    once = mirrored(templates, None)
    # Reversing the columns without inverting the imaginary rows would not be recognised again.
    twice = mirrored(once, None)
    assert (twice.codes == templates.codes).all() and (twice.masks == templates.masks).all()
    assert (once.codes != templates.codes).any()
    assert all(recognise(templates[row : row + 1]) for row in range(20))
    assert len(mirrored(templates[:0], recognise(templates))) == 0
    assert mirrored(templates, "another") is None


def test_unknown_encoders_have_no_mirror():
    bits = np.random.default_rng(0).random((4, 20, 512)) < 0.5
    assert mirrored(Templates.pack(bits, np.ones_like(bits)), None) is None
