"""Finding labels."""

import numpy as np
import pytest

from gpuiris.core.records import among


@pytest.mark.parametrize("prefix", [b"", b"a subject's long name "])
@pytest.mark.parametrize("step", [2, 97])
def test_among_finds_whole_labels_of_any_width(prefix, step):
    labels = np.strings.add(prefix, np.arange(2000).astype("S4"))
    longer = [labels[1] + b" and more", labels[1999] + b"9" * 30]
    wanted = np.unique([*labels[::step], *longer])
    assert np.flatnonzero(among(labels, wanted)).tolist() == list(range(0, 2000, step))
    assert np.flatnonzero(among(labels, np.array([prefix + b"19"]))).tolist() == [19]
