"""Ordinary forms of input give the same gallery; bad ones give a clear error and change nothing."""

import io
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from helpers import cli, contents, people
from scipy.io import loadmat, savemat

import gpuiris
from gpuiris.core.errors import InputError
from gpuiris.formats.intake import InputOptions, Intake, read_records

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
            f"g{name}", {"codes": CODES[:2], "ids": list(ids)}, threshold=0, backend="numpy"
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


def read(*inputs):
    records = read_records(inputs)
    labels = records.labels
    arrays = (*records.templates.unpack(), labels.ids, labels.subjects, labels.eyes)
    return [array.tolist() for array in arrays]


class Tensor:
    """Like a PyTorch tensor that needs gradients: NumPy cannot read it until it is detached."""

    dtype = "torch.float32"

    def __init__(self, array):
        self._array, self.shape = array, array.shape

    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("detach it first")

    def detach(self):
        return self

    cpu = detach

    def numpy(self):
        return self._array


IN_MEMORY = {
    "other names": {"Codes": CODES, "mask_codes": MASKS},
    "tensors": bits_as(Tensor) | {"scores": Tensor(np.ones(6))},
    "lists of tensors": bits_as(lambda bits: [Tensor(item) for item in bits]),
    "numpy.ma": {"codes": np.ma.masked_array(CODES, ~MASKS)},
    "a list of numpy.ma": {"codes": list(np.ma.masked_array(2 * CODES - 1, ~MASKS))},
    "numpy.ma and masks": {
        "codes": np.ma.masked_array(CODES, ~MASKS & (np.arange(61) < 30)),
        "masks": MASKS | (np.arange(61) < 30),
    },
}


@pytest.mark.parametrize("form", IN_MEMORY)
def test_arrays_of_other_libraries(form):
    labels = {name: CLEAN[name] for name in ("ids", "subjects", "eyes")}
    assert read(IN_MEMORY[form] | labels) == read(CLEAN)


def test_data_frames_and_what_lies_under_a_mask():
    assert read(pd.DataFrame({name: list(array) for name, array in CLEAN.items()})) == read(CLEAN)
    codes, masks, *_ = read(np.ma.masked_invalid(np.where(MASKS, CODES, np.nan)))
    assert masks == MASKS.tolist() and (codes == CODES)[MASKS].all()
    for pair in ((CODES, MASKS), (CODES[0], MASKS[0])):
        with pytest.raises(InputError, match="codes and their masks"):
            read(pair)


def cell_array(items):
    cells = np.empty((len(items), 1), object)
    for row, item in enumerate(items):
        cells[row, 0] = item
    return cells


@pytest.mark.parametrize(
    "subjects",
    [
        *(["7", word] for word in ("NA", "#N/A", "NULL", "nan", "None", "<NA>", " ", None)),
        np.array([7, np.nan]),
        np.array([b"7", b"NaN"]),
        np.ma.masked_array([7, 7], [False, True]),
        pd.Series(["7", None], dtype="string"),
        pd.Series([7, None], dtype="Int64"),
        pd.Series(["7", None], dtype="category"),
        cell_array([np.array(["7"]), np.empty((0, 0))]),
    ],
)
def test_missing_subjects(subjects):
    assert read({"codes": CODES[:2], "subjects": subjects})[3] == [b"7", b""]


def save_matlab_hdf5(path, arrays):
    """As MATLAB's `save -v7.3`: axes reversed, text as UTF-16, and cells as references."""

    def put(group, name, array, kind, **options):
        group.create_dataset(name, data=array.T, **options).attrs["MATLAB_class"] = np.bytes_(kind)
        return group[name].ref

    with h5py.File(path, "w", userblock_size=512) as file:
        cells = file.create_group("#refs#")
        for name, array in arrays.items():
            if array.dtype == bool:
                put(file, name, array.astype(np.uint8), "logical")
                continue
            texts = [np.frombuffer(text.encode("utf-16-le"), "<u2")[None] for text in array]
            references = [put(cells, f"{name}{n}", text, "char") for n, text in enumerate(texts)]
            put(file, name, cell_array(references), "cell", dtype=h5py.ref_dtype)


def test_matlab_files(here):
    clean = CLEAN | {"subjects": np.array(["a", "a", "bcd", "bcd", "é", "é"])}
    cells = {name: cell_array(clean[name].tolist()) for name in ("ids", "subjects")}
    savemat("characters.mat", clean)
    savemat("cells.mat", clean | cells | {"ids": cells["ids"].T, "codes": CODES * 1.0})
    save_matlab_hdf5("v73.mat", clean)
    save_matlab_hdf5("v73.h5", clean)
    for given in ("characters.mat", "cells.mat", loadmat("cells.mat"), "v73.mat", "v73.h5"):
        assert read(given) == read(clean)
    assert read(loadmat("characters.mat")) == read(clean)


def test_npy_files(here):
    for folder in ("whole", "singles", "codes", "masks"):
        Path(folder).mkdir()
    for name, array in CLEAN.items():
        np.save(f"whole/{name}.npy", array)
    assert read("whole") == read("whole/codes.npy") == read(CLEAN)
    for stem, code, mask in zip("ab", CODES, MASKS, strict=False):
        for name, bits in (("code", code), ("mask", mask)):
            np.save(f"singles/{stem}_{name}.npy", bits)
            np.save(f"{name}s/{stem}.npy", bits)
    expected = [CODES[:2].tolist(), MASKS[:2].tolist(), [b"a", b"b"]]
    assert read("singles")[:3] == read("codes")[:3] == read("codes", "masks")[:3] == expected


@pytest.mark.parametrize("name", ["noise_masks", "occlusion", "valid", "m"])
def test_masks_under_an_unknown_name_are_not_dropped(name, here):
    for path, save in SAVERS.items():
        save(path, codes=CODES, **{name: MASKS})
        with pytest.raises(InputError, match=f"found '{name}' but no 'masks'"):
            read(path)


def test_masks_beside_an_archive_are_not_dropped(here):
    np.savez("day.npz", codes=CODES)
    np.savez("day_with_masks.npz", **CLEAN)
    intake = Intake(["day.npz", "day_with_masks.npz"], None, InputOptions())
    assert len(list(intake.read(0))) == 2 and intake.unmasked == 6
    np.savez("day_masks.npz", masks=MASKS)
    with pytest.raises(InputError, match="looks like the mask of day"):
        read("day.npz")


def test_a_gallery_is_an_input(here, small_segments):
    arrays = people(600)
    gpuiris.enroll("north", arrays, encoder="lg")
    gpuiris.remove("north", arrays["ids"][[0, 300]])
    remaining = {name: np.delete(array, [0, 300], axis=0) for name, array in arrays.items()}
    assert read("north") == read(gpuiris.Gallery("north")) == read(remaining)
    intake = Intake(["north"], None, InputOptions())
    assert [len(records) for _, records in intake.read(0)] == [255, 255, 88]
    assert (intake.encoder, intake.count) == ("lg", 598)


def test_an_empty_night(gallery):
    Path("empty").mkdir()
    Path("empty.jsonl").touch()
    assert gpuiris.enroll("g", "empty", "empty.jsonl", []).enrolled == 0
    with pytest.raises(InputError, match="no usable record"):
        gpuiris.enroll("new", "empty")


@pytest.mark.parametrize("name", ["mano_L", "noise", "ana_mano", "mask_1", "ana_mask"])
def test_a_person_may_be_named_like_a_mask(name, here):
    Path("night").mkdir()
    for stem, row in (("bo", 0), (name, 1)):
        np.save(f"night/{stem}", CODES[row])
    if name != "ana_mask":
        assert set(read_records(["night"]).labels.ids.tolist()) == {b"bo", name.encode()}
    for stem, row in (("bo", 0), (name, 1)):
        np.save(f"night/{stem}_mask", MASKS[row])
    result = gpuiris.enroll("g", "night")
    assert (result.enrolled, result.unmasked, result.ignored) == (2, 0, [])


def test_a_missing_hdf5_filter_is_named(here):
    with h5py.File("a.h5", "w") as file:
        options = {"chunks": CODES.shape, "compression": 32001, "allow_unknown_filter": True}
        codes = file.create_dataset("codes", CODES.shape, "u1", **options)
        codes.id.write_direct_chunk((0, 0, 0), bytes(100))
    with pytest.raises(InputError, match="compressed by the HDF5 filter 32001, which is not"):
        gpuiris.enroll("g", "a.h5")


def test_a_missing_part_of_an_hdf5_file_is_named(here):
    Path("in").mkdir()
    with h5py.File("in/virtual.h5", "w") as virtual, h5py.File("in/linked.h5", "w") as linked:
        for name in ("codes", "masks"):
            layout = h5py.VirtualLayout(CODES.shape, bool)
            layout[:3] = h5py.VirtualSource("first.h5", name, CODES[:3].shape)
            layout[3:] = h5py.VirtualSource("second.h5", name, CODES[3:].shape)
            virtual.create_virtual_dataset(name, layout)
            linked[name] = h5py.ExternalLink("second.h5", name)
    save_h5("in/first.h5", codes=CODES[:3], masks=MASKS[:3])
    for name, cause in (("virtual", "part second.h5 is missing"), ("linked", "from second.h5")):
        with pytest.raises(InputError, match=cause):
            gpuiris.enroll("g", f"in/{name}.h5", skip_bad=True)
    save_h5("in/second.h5", codes=CODES[3:])
    with pytest.raises(InputError, match=r"'masks' is missing from in/second\.h5"):
        gpuiris.enroll("g", "in/virtual.h5", skip_bad=True)
    save_h5("in/second.h5", codes=CODES[3:], masks=MASKS[3:])
    assert (read_records(["in/virtual.h5"]).templates.unpack()[1] == MASKS).all()
