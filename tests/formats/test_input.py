"""Ordinary forms of input give the same gallery; bad ones give a clear error and change nothing."""

import io
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import cli, contents, part, people

import gpuiris
from gpuiris.core.errors import InputError

CLEAN = {name: array for name, array in people(6, rows=10, columns=61).items() if name != "people"}
CODES, MASKS = CLEAN["codes"], CLEAN["masks"]


def stored(path):
    records = gpuiris.Gallery(path).records(0)
    return [
        array.tolist() for array in (*records.templates.unpack(), *vars(records.labels).values())
    ]


def bits_as(convert):
    return {"codes": convert(CODES), "masks": convert(MASKS)}


def packed_with_junk(bits):
    return np.packbits(np.pad(bits, ((0, 0), (0, 0), (0, 3)), constant_values=True), axis=-1)


ORDINARY = {
    "uint8": bits_as(lambda a: a.astype(np.uint8)),
    "int64": bits_as(lambda a: a.astype(np.int64)),
    "big-endian": bits_as(lambda a: a.astype(">i2")),
    "float": bits_as(lambda a: a.astype(np.float32)),
    "0/255": bits_as(lambda a: a * np.uint8(255)),
    "-1/+1": bits_as(lambda a: 2 * a.astype(np.int8) - 1),
    "fortran": bits_as(np.asfortranarray),
    "packed": bits_as(lambda a: np.packbits(a, axis=-1)) | {"columns": 61},
    "packed with junk padding": bits_as(packed_with_junk) | {"columns": np.array([61])},
    "unpacked with columns": {"columns": 61},
    "bytes": {name: CLEAN[name].astype("S") for name in ("ids", "subjects", "eyes")},
    "eye words": {"eyes": np.array(["left", "Right", "l", "r", "LEFT ", "R"])},
    "other arrays": {"quality": np.arange(6)},
}


def save_h5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            text = np.asarray(array).dtype.kind == "U"
            file[name] = np.asarray(array).astype(h5py.string_dtype()) if text else array


SAVERS = {"a.npz": np.savez, "compressed.npz": np.savez_compressed, "a b.H5": save_h5}


@pytest.mark.parametrize("form", ORDINARY)
def test_ordinary_forms(form, here, monkeypatch):
    monkeypatch.setattr("gpuiris.formats.arrays.CHUNK_BYTES", 2500)
    gpuiris.enroll("clean", CLEAN)
    assert stored("clean")[:2] == [CODES.tolist(), MASKS.tolist()]
    gpuiris.enroll("arrays", CLEAN | ORDINARY[form])
    assert stored("arrays") == stored("clean")
    for number, (name, save) in enumerate(SAVERS.items()):
        save(name, **CLEAN | ORDINARY[form])
        gpuiris.enroll(f"{number}", name)
        assert stored(f"{number}") == stored("clean")


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (np.array([7, 8]), ["7", "8"]),
        (np.array([7.0, 8.0]), ["7", "8"]),
        (np.array(["007", "7"]), ["007", "7"]),
        (np.array(['Łukasz, "Ł"', "眼"]), ['Łukasz, "Ł"', "眼"]),
        (np.array(["é".encode(), b"e"]), ["é", "e"]),
    ],
)
def test_ids_are_kept_as_text(ids, expected, here):
    for name, save in SAVERS.items():
        save(name, codes=CODES[:2], ids=ids)
        gpuiris.enroll(f"g{name}", name)
        hits = gpuiris.identify(
            f"g{name}", {"codes": CODES[:2], "ids": list(ids)}, threshold=0
        ).hits
        assert hits.gallery_id.tolist() == hits.probe_id.tolist() == expected


def test_folders_single_templates_and_missing_labels(here):
    Path("in/more.d").mkdir(parents=True)
    np.savez("in/one.npz", codes=CODES[0])
    np.savez("in/more.d/one.npz", codes=CODES[1:3])
    Path("in/more.d/one.npz").rename("in/more.d/one.NPZ")
    for stray in ("Thumbs.db", "._one.npz"):
        Path("in", stray).write_bytes(b"junk")
    assert gpuiris.enroll("g", "in", id_from="path").enrolled == 3
    assert gpuiris.enroll("g", CODES[3]).templates == 4
    assert gpuiris.enroll("g", {"codes": CODES[4], "ids": "x", "eyes": "L"}).templates == 5
    assert gpuiris.enroll("g", CODES[:0]).enrolled == 0
    _, masks, ids, subjects, _ = stored("g")
    assert ids == [b"one", b"more.d/one:0", b"more.d/one:1", b"3", b"x"]
    assert np.all(masks) and not any(subjects)


def changed(array, where, value):
    array = array.astype(type(value) if isinstance(value, float | int) else array.dtype)
    array[where] = value
    return array


NEW = CLEAN | {"ids": np.array(list("abcdef"))}
BAD = {
    "flat": (bits_as(lambda a: a.reshape(6, -1)), "Reshape it"),
    "repeated id": ({"ids": np.array(list("abcdeb"))}, "'b' stands more than once"),
    "enrolled id": ({"ids": np.array([*"abcde", CLEAN["ids"][2]])}, "is already in"),
    "empty id": ({"ids": np.array([*"abcde", ""])}, "record 5 has an empty id"),
    "long id": ({"ids": np.array([*"abcde", "x" * 300])}, "at most 255 bytes"),
    "latin-1 id": ({"ids": np.array([b"a", b"b", b"c", b"d", b"e", b"\xe9"])}, "'ids' of record 5"),
    "geometry": (bits_as(lambda a: a[:, :9]), "9 x 61 templates"),
    "encoder": ({"encoder": "qsw"}, "encoder 'qsw'"),
    "value 2": ({"codes": changed(CODES, (4, 1, 1), 2)}, "value 2 in record 4"),
    "three values": ({"codes": changed(CODES, (3, 1, 1), -1)}, "value -1 in record 3"),
    "half": ({"masks": changed(MASKS, (2, 0, 0), 0.5)}, "value 0.5 in record 2"),
    "nan": ({"codes": changed(CODES, (1, 0, 0), np.nan)}, "value nan in record 1"),
    "text": ({"codes": CODES.astype("U1")}, "must hold numbers"),
    "short masks": ({"masks": MASKS[:5]}, "'masks' has shape"),
    "short ids": ({"ids": np.array(list("abc"))}, "'ids' has shape"),
    "pickled": ({"ids": np.array(list("abcdef"), object)}, "pickled"),
    "blank": ({"codes": changed(CODES, (2, slice(None), slice(2, None)), 1)}, "'c', has a blank"),
    "empty mask": ({"masks": changed(MASKS, 3, 0)}, "'d', has an empty mask"),
    "eyes": ({"eyes": np.arange(6) % 2}, "Use L or left"),
    "columns": (ORDINARY["packed"] | {"columns": 80}, "pack into 10 bytes"),
}


def refused(path, message):
    before = contents("g")
    with pytest.raises(InputError, match=message) as caught:
        gpuiris.enroll("g", path)
    assert path in str(caught.value) and contents("g") == before


@pytest.fixture
def gallery(here, small_segments):
    gpuiris.enroll("g", CLEAN, encoder="lg")


@pytest.mark.parametrize("fault", BAD)
def test_bad_input(fault, gallery):
    np.savez("bad.npz", **NEW | BAD[fault][0])
    refused("bad.npz", BAD[fault][1])


def test_wrong_names_and_shapes(gallery):
    np.savez("flat.npz", codes=np.zeros((20, 10240), bool))
    refused("flat.npz", "Reshape it")
    np.savez("mask.npz", codes=CODES, mask=MASKS)
    refused("mask.npz", "found 'mask' but no 'masks'")
    np.savez("nameless.npz", CODES)
    refused("nameless.npz", "no array named 'codes'; found 'arr_0'")
    refused("absent.npz", "does not exist")


def test_huge_shapes_are_refused_from_the_header(gallery):
    header = io.BytesIO()
    claim = {"descr": "|b1", "fortran_order": False, "shape": (10**7, 10, 61)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile("claims.npz", "w") as archive:
        archive.writestr("codes.npy", header.getvalue())
    refused("claims.npz", "header claims")
    for shape, message in (
        ((10**10, 10, 61), "Split it"),
        ((2, 10**5, 10**5), "outside the limit"),
    ):
        with h5py.File("claims.h5", "w") as file:
            file.create_dataset("codes", shape, bool, chunks=(1, 10, 61))
        refused("claims.h5", message)


@pytest.mark.parametrize("name", SAVERS)
def test_truncated_files(name, gallery):
    SAVERS[name](name, **NEW)
    whole = Path(name).read_bytes()
    for size in (0, 10, len(whole) // 2, len(whole) - 30):
        Path(name).write_bytes(whole[:size])
        refused(name, "cannot be read")


def test_a_corrupted_archive_is_refused_or_read_right(gallery):
    np.savez("good.npz", **NEW)
    gpuiris.enroll("good", "good.npz")
    whole, random, refusals = Path("good.npz").read_bytes(), np.random.default_rng(0), 0
    for attempt in range(80):
        damaged = bytearray(whole)
        damaged[random.integers(len(whole))] ^= 1 << random.integers(8)
        Path("damaged.npz").write_bytes(damaged)
        try:
            gpuiris.enroll(f"{attempt}", "damaged.npz")
        except InputError:
            refusals += 1
            assert not Path(f"{attempt}").exists()
        else:
            assert stored(f"{attempt}") == stored("good")
    assert refusals > 60


def test_a_late_error_undoes_the_segments_already_written(gallery, monkeypatch):
    monkeypatch.setattr("gpuiris.formats.arrays.CHUNK_BYTES", 50_000)
    many = people(900, rows=10, columns=61, seed=1)
    many["masks"][880] = False
    np.savez("many.npz", **many)
    refused("many.npz", "record 880")
    done = cli("enroll", "g", "many.npz", "--skip-bad")
    assert f"Skipped '{many['ids'][880]}': an empty mask" in done.stdout
    assert gpuiris.info("g")["templates"] == 905


def test_inverted_masks_and_other_encoders(here):
    usual = people(200, rows=20, columns=512)
    gpuiris.enroll("g", usual)
    batch = people(30, rows=20, columns=512, seed=1)
    with pytest.raises(InputError, match="inverted"):
        gpuiris.identify("g", batch | {"masks": ~batch["masks"]}, threshold=0.3, skip_bad=True)
    finer = batch | {"codes": np.tile(batch["codes"][..., ::2], 2)}
    with pytest.raises(InputError, match="another encoder"):
        gpuiris.enroll("g", finer)
    noisy = batch | {
        "codes": batch["codes"] ^ (np.random.default_rng(0).random((30, 20, 512)) < 0.2)
    }
    for fitting in (
        noisy,
        part(batch, slice(1)),
        people(30, rows=20, columns=512, hard=True, seed=2),
    ):
        assert len(gpuiris.identify("g", fitting, threshold=0.3).status) == len(fitting["ids"])
    assert gpuiris.enroll("g", finer, allow_mismatch=True).enrolled == 30
