from pathlib import Path

import numpy as np
import pytest
from helpers import cli
from PIL import Image
from scipy.ndimage import gaussian_filter

import gpuiris
from gpuiris.core.errors import InputError


def save(path, pixels):
    Path(path).parent.mkdir(exist_ok=True)
    Image.fromarray(np.clip(pixels, 0, 255).astype(np.uint8)).save(path)


def texture(random, shape=(64, 512)):
    field = gaussian_filter(random.normal(size=shape), 2, mode="wrap")
    return field / field.std()


@pytest.mark.parametrize("encoder", ["lg", "qsw"])
def test_captures_of_one_eye_match_and_no_others(encoder, here):
    random, shifts = np.random.default_rng(0), {}
    for eye in range(20):
        iris = texture(random)
        for capture in range(3):
            shifts[f"{eye}-{capture}"] = shift = random.integers(-7, 8)
            light = 120 + 40 * np.sin(2 * np.pi * (np.arange(512) / 512 + random.random()))
            noise = 0.4 * texture(random) + 0.4 * random.normal(size=iris.shape)
            strip, mask = (
                light + random.uniform(6, 25) * np.roll(iris + noise, shift, 1),
                np.full(iris.shape, 255),
            )
            # The same lashes lie over every eye, and must not make impostors match.
            lid = slice(random.integers(10, 40), None), slice(60, 220)
            strip[lid], mask[lid] = (
                np.broadcast_to(255 * (np.arange(512) // 9 % 2), iris.shape)[lid],
                0,
            )
            save(f"strips/{eye}-{capture}.png", strip)
            save(f"strips/{eye}-{capture}_mask.png", mask)
    cli("encode", "strips", "-o", "t.npz", "--encoder", encoder)
    gpuiris.enroll("g", "t.npz")
    pairs = gpuiris.dedup("g").pairs
    assert len(pairs) == 60 and pairs.distance.max() < 0.3
    for pair in pairs:
        assert pair["id_a"][:-1] == pair["id_b"][:-1]
        assert abs(pair["shift"] - (shifts[pair["id_b"]] - shifts[pair["id_a"]])) <= 1
    assert (gpuiris.info("g")["rows"], gpuiris.info("g")["encoder"]) == (20, f"gpuiris-{encoder}")


def test_the_layouts_of_osiris_and_iitd(here):
    strip = 128 + 30 * texture(np.random.default_rng(0))
    for name, pixels in (("a_imno", strip), ("a_mano", 255 * (np.arange(512) < 256) + 0 * strip)):
        save(f"osiris/{name}.bmp", pixels)
    for name in ("a_mask", "a_segm"):
        save(f"osiris/{name}.bmp", np.zeros((240, 320)))
    Path("iitd").mkdir()
    Image.open("osiris/a_imno.bmp").resize((432, 48)).convert("RGB").save("iitd/001_1.BMP")
    osiris, iitd = gpuiris.encode("osiris"), gpuiris.encode("iitd")
    pair = gpuiris.compare(osiris, iitd)
    assert (osiris["ids"][0], iitd["ids"][0], pair["valid_bits"]) == ("a", "001_1", 5120)
    assert pair["distance"] < 0.1
    with pytest.raises(InputError, match="Segment and normalise it first"):
        gpuiris.encode("osiris/a_segm.bmp")
    save("flat/a.png", np.full((64, 512), 90))
    with pytest.raises(InputError, match="blank code"):
        gpuiris.enroll("g", gpuiris.encode("flat"))


def test_masks_in_a_folder_beside_the_strips_or_under_another_name(here):
    save("strips/a.png", 128 + 30 * texture(np.random.default_rng(0)))
    save("masks/a.png", np.tile(255 * (np.arange(512) < 256), (64, 1)))
    assert np.unpackbits(gpuiris.encode("strips")["masks"]).mean() == 0.5
    Path("masks/a.png").rename("strips/mask_a.png")
    with pytest.raises(InputError, match="Name it a_mask"):
        gpuiris.encode("strips")
