"""Other tools' files: their own samples where at hand, and files made to their layouts."""

import base64
import json
import os
import shutil
import struct
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import ROOT
from helpers import people, rows_of
from PIL import Image
from scipy.io import savemat

import gpuiris
from gpuiris.core.errors import InputError
from gpuiris.core.records import Labels
from gpuiris.formats.intake import InputOptions, Intake, read_records

SAMPLES = Path(os.environ.get("GPUIRIS_SAMPLES", ROOT.parent / "shared" / "samples"))


@pytest.mark.parametrize(
    ("tool", "column", "shift", "tolerance"),
    [
        ("open-iris", "simple", 15, 1e-6),
        ("masek", "distance", 8, 1e-6),
        ("usit", "distance", 16, 0.01),
        ("osiris", "distance", 10, None),
    ],
)
def test_the_tools_own_scores(tool, column, shift, tolerance, here):
    if not SAMPLES.exists():
        pytest.skip("the tools' sample files are not distributed; set GPUIRIS_SAMPLES")
    assert gpuiris.enroll("g", SAMPLES / tool).enrolled == 6
    settings = {"score": "raw", "max_shift": shift, "threshold": 0.35, "backend": "numpy"}
    hits = gpuiris.identify("g", SAMPLES / tool, top=6, **settings).hits
    ours = {(row["probe_id"], row["gallery_id"]): row for row in hits}
    published = rows_of(SAMPLES / f"{tool}-scores.csv")
    assert len(published) == 30
    for row in published:
        hit, distance = ours[row["probe"], row["gallery"]], float(row[column])
        assert hit["match"] == (distance <= 0.35) == (row["probe"][0] == row["gallery"][0])
        assert tolerance is None or abs(hit["distance"] - distance) <= tolerance


def _serialised(code, mask):
    def text(bits):
        return base64.b64encode(
            np.packbits(bits.reshape(2, 2, 16, -1).transpose(2, 3, 0, 1))
        ).decode()

    return {"iris_codes": text(code), "mask_codes": text(mask), "iris_code_version": "v0.1"}


def _image(path, pixels):
    Image.fromarray(pixels.astype(np.uint8)).save(path)


def _usit(stem, code, mask):
    for ending, bits in (("_code.png", code), ("_mask.png", mask)):
        _image(stem + ending, np.packbits(bits)[None])


def _masek(stem, code, mask):
    mixed = (bits.reshape(20, 2, 240).transpose(0, 2, 1).reshape(20, 480) for bits in (code, ~mask))
    savemat(stem + ".mat", dict(zip(("template", "mask"), mixed, strict=True)), do_compression=True)


def _osiris(stem, code, mask):
    _image(stem + "_code.bmp", 255 * code)
    _image(stem + "_mano.bmp", 255 * mask[:8])


def _hdbif(stem, code, mask):
    np.savez_compressed(stem + "_tmpl.npz", code.reshape(3, 8, -1))
    _image(stem + "_mask_polar.png", 255 * np.pad(mask[:8], ((8, 8), (0, 0))))


def _thesis(stem, code, mask):
    for ending, bits in (("_code.txt", code), ("_mask.txt", mask)):
        words = (str(int("".join(map(str, word)), 2)) for word in bits.reshape(160, 64).astype(int))
        Path(stem + ending).write_text("\r\n".join(words) + "\r\n", encoding="utf-8-sig")


def _json(ending):
    return lambda stem, *bits: Path(stem + ending).write_text(json.dumps(_serialised(*bits)) + "\n")


TOOLS = {
    "open-iris": (64, 256, _json(".json")),
    "iris-mpc": (64, 200, _json(".jsonl")),
    "usit": (20, 512, _usit),
    "masek": (40, 240, _masek),
    "osiris": (24, 128, _osiris),
    "hdbif": (24, 128, _hdbif),
    "thesis": (20, 512, _thesis),
}


def written(tool, stems):
    rows, columns, write = TOOLS[tool]
    arrays = people(len(stems), rows=rows, columns=columns)
    masks = np.tile(arrays["masks"][:, -8:], (1, 3, 1)) if rows == 24 else arrays["masks"]
    for stem, code, mask in zip(stems, arrays["codes"], masks, strict=True):
        Path(stem).parent.mkdir(parents=True, exist_ok=True)
        write(stem, code, mask)
    return [arrays["codes"].tolist(), masks.tolist()]


def read(*inputs, **options):
    records = read_records(inputs, InputOptions(**options))
    ids = [name.decode().removesuffix(":1") for name in records.labels.ids]
    return ids, [bits.tolist() for bits in records.templates.unpack()]


@pytest.mark.parametrize("tool", TOOLS)
def test_folders_and_files(tool, here):
    expected = written(tool, ["in/007", "in/a b/Ł.1", "in/c/007"])
    for path in Path("in/a b").iterdir():
        path.rename(path.with_suffix(path.suffix.upper()))
    for stray in ("Thumbs.db", "notes.txt", "photo.png", "._007.json"):
        Path("in", stray).write_bytes(b"junk")
    Path("in/settings.json").write_text('{"camera": "one of ours", "eyes": 2}')
    assert read("in", id_from="path") == (["007", "a b/Ł.1", "c/007"], expected)
    with pytest.raises(InputError, match="--id-from path"):
        gpuiris.enroll("g", "in")
    files = sorted(Path("in/c").iterdir())
    code = next(path for path in files if "_ma" not in path.name)
    assert read(*files) == read(code) == (["007"], [[bits[2]] for bits in expected])
    if len(files) == 2:
        next(path for path in files if path != code).unlink()
        with pytest.raises(InputError, match=r"007.* has no mask"):
            read("in", id_from="path")
        assert np.all(read("in/c")[1][1])
    code.rename("renamed.dat")
    with pytest.raises(InputError, match="Pass --format"):
        read("renamed.dat")
    assert read("renamed.dat", format=tool)[1][0] == expected[0][2:]


def test_names_that_repeat_under_two_named_folders(here):
    expected = written("usit", ["monday/1", "tuesday/1"])
    assert read("monday", "tuesday", id_from="path") == (["monday/1", "tuesday/1"], expected)
    assert read("monday", id_from="path")[0] == ["1"]


def test_masks_in_a_folder_of_their_own(here):
    expected = written("hdbif", ["templates/a", "templates/b"])
    Path("processed").mkdir()
    for mask in list(Path("templates").glob("*.png")):
        shutil.move(mask, "processed")
    assert read("templates", "processed")[1] == expected


def everything(*inputs, **options):
    """The intake, once it has read all, and the ids, subjects and eyes that it gave."""
    intake = Intake(inputs, None, InputOptions(**options))
    labels = Labels.join([records.labels for _, records in intake.read(0)])
    return intake, *(column.tolist() for column in (labels.ids, labels.subjects, labels.eyes))


def test_current_hdbif(here):
    codes, masks = map(np.array, written("hdbif", ["templates/a", "templates/b"]))
    Path("dataProcessed").mkdir()
    for stem, code in zip("ab", codes, strict=True):
        np.savez_compressed(f"templates/{stem}_tmpl.npz", [code.reshape(3, 8, -1)])
        shutil.move(
            f"templates/{stem}_mask_polar.png", f"dataProcessed/{stem}_mask_polar_MCCNet.png"
        )
        _image(f"dataProcessed/{stem}_seg_mask.png", np.zeros((48, 64)))
    for inputs in (["."], ["templates"], ["templates/a_tmpl.npz", "templates/b_tmpl.npz"]):
        assert read(*inputs) == (["a", "b"], [codes.tolist(), masks.tolist()])
    assert everything(".")[0].ignored == []

    margins = ((8, 8), (0, 0))
    planes = np.pad(codes[0].reshape(3, 8, -1).transpose(1, 2, 0), (*margins, (0, 0)))
    savemat("c_tmpl.mat", {"codePol": planes * 1.0, "maskPol": np.pad(masks[0, :8], margins)})
    for name in (None, "hdbif"):
        assert read("c_tmpl.mat", format=name) == (["c"], [codes[:1].tolist(), masks[:1].tolist()])


def test_usits_own_names(here):
    expected = written("usit", ["in/a", "in/b"])
    for stem in ("in/a", "in/b"):
        shutil.move(f"{stem}_mask.png", f"{stem}_codemask.png")
        _image(f"{stem}_mask.png", np.full((64, 512), 255))
        _image(f"{stem}_texture.png", np.full((64, 512), 90))
    for name in (None, "usit"):
        assert read("in", format=name) == (["a", "b"], expected)
    Path("in/a_codemask.png").unlink()
    with pytest.raises(InputError, match=r"mask of a texture.*-om NAME_codemask"):
        read("in")


@pytest.mark.parametrize("masks", ["masks/{}/1_mask.png", "masks/{}/1.png", "codes/{}/mask/1.png"])
def test_masks_in_a_parallel_tree(masks, here):
    expected = written("usit", ["codes/x/1", "codes/y/1"])
    for person in "xy":
        Path(masks.format(person)).parent.mkdir(parents=True)
        shutil.move(f"codes/{person}/1_mask.png", masks.format(person))
    assert read("codes", id_from="path") == (["x/1", "y/1"], expected)


@pytest.mark.parametrize("name", ["a_noise.png", "mask_a.png", "a_mask.bmp", "a-mask-final.png"])
def test_a_mask_under_an_unknown_name_is_not_dropped(name, here):
    expected = written("usit", ["in/a"])
    shutil.move("in/a_mask.png", f"in/{name}")
    for given in ("in", "in/a_code.png"):
        with pytest.raises(InputError, match=r"looks like the mask.* as a_codemask\.png"):
            read(given)
    shutil.move(f"in/{name}", "in/a_codemask.png")
    assert read("in")[1] == expected
    assert everything("in")[0].unmasked == 0
    Path("in/a_codemask.png").unlink()
    assert everything("in")[0].unmasked == 1


def test_what_looks_like_a_template_is_listed(here):
    written("usit", ["in/a", "in/b", "in/lost"])
    Path("in/lost_code.png").unlink()
    shutil.copy("in/a_code.png", "in/c.png")
    for name in ("d_code.tif", "e.pkl", "more.zip", "f.npz.bak", "Thumbs.db", "notes.txt"):
        Path("in", name).write_bytes(b"junk")
    savemat("in/eye.jpg-houghpara.mat", {"circleiris": [1, 2, 3]})
    savemat("in/g.mat", {"bits": np.eye(3)})
    np.save("in/h.npy", np.eye(3))
    np.save("in/i_noise.npy", np.eye(3))
    gpuiris.enroll("in/gallery", people(2))
    intake, ids, _, _ = everything("in")
    assert ids == [b"a", b"b"]
    assert {Path(file).name for file, _ in intake.ignored} == {
        *("c.png", "d_code.tif", "e.pkl", "more.zip", "f.npz.bak", "g.mat", "h.npy"),
        *("i_noise.npy", "lost_mask.png", "gallery"),
    }


def test_maseks_caches_and_flat_lists(here):
    expected = written("masek", ["in/a"])
    savemat("in/a.bmp-houghpara.mat", {"circleiris": [1, 2, 3], "imagewithnoise": np.eye(9)})
    assert read("in") == read(*Path("in").iterdir()) == (["a"], expected)
    savemat("flat.mat", dict.fromkeys(("template", "mask"), np.zeros((8, 9600), bool)))
    with pytest.raises(InputError, match="each template to a file of its own"):
        read("flat.mat")


def _lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def test_iris_mpc_lists_both_eyes_of_each_person(here, caplog):
    arrays = people(4, rows=64, columns=200)
    records = list(map(_serialised, arrays["codes"], arrays["masks"]))
    _lines("db.ndjson", records)
    assert everything("db.ndjson")[1:] == (
        [b"db:1", b"db:2", b"db:3", b"db:4"],
        [b"db:person1", b"db:person1", b"db:person2", b"db:person2"],
        [1, 2, 1, 2],
    )
    assert everything("db.ndjson", format="jsonl")[2:] == ([b""] * 4, [0] * 4)
    _lines("db.ndjson", records[:3])
    assert everything("db.ndjson")[2:] == ([b""] * 3, [0] * 3) and "two for each" in caplog.text


def test_open_iris_labels_and_failed_captures(here):
    arrays = people(2, rows=64, columns=256)
    first, second = map(_serialised, arrays["codes"], arrays["masks"])
    failed = {"error": {"error_type": "OcclusionError"}, "iris_template": None}
    outputs = [
        failed | {"metadata": {"image_id": "f", "eye_side": "left"}},
        {"iris_template": first, "metadata": {"image_id": "im1", "eye_side": "right"}},
        {"iris_template": second | {"image_id": "im2"}, "metadata": {"image_id": None}},
    ]
    _lines("out.jsonl", outputs)
    for given in ("out.jsonl", outputs):
        with pytest.raises(InputError, match=r"'f', has a failed capture \(Occ.*--skip-bad"):
            everything(given)
        intake, ids, _, eyes = everything(given, skip_bad=True)
        assert (ids, eyes) == ([b"f", b"im1", b"im2"], [1, 2, 0])
        assert intake.skipped == [("f", "a failed capture (OcclusionError)")]
    assert everything("out.jsonl", skip_bad=True, id_from="path")[1][1] == b"out:2"
    assert gpuiris.enroll("g", outputs, skip_bad=True).enrolled == 2
    status = gpuiris.identify("g", outputs[0], skip_bad=True, threshold=0.3, backend="numpy").status
    assert (status.id.tolist(), status.status.tolist()) == (["f"], ["inconclusive"])


def test_the_old_axes_of_open_iris(here):
    expected = written("open-iris", ["a", "b"])
    codes, masks = (
        np.reshape(bits, (2, 2, 2, 16, 256)).transpose(0, 3, 4, 1, 2) for bits in expected
    )
    pairs = list(zip(codes, masks, strict=True))
    _lines("old.jsonl", [{"iris_codes": c.tolist(), "mask_codes": m.tolist()} for c, m in pairs])
    np.savez("old.npz", iris_codes=codes, mask_codes=masks)
    stacked = [{"codes": codes, "masks": masks}, {"iris_codes": codes, "mask_codes": masks}]
    for form in ("old.jsonl", "old.npz", pairs, *stacked):
        assert read(form)[1] == expected and everything(form)[0].encoder == "open-iris"
    assert read(*pairs)[1] == expected


def test_the_forms_of_open_iris(here):
    expected = written("open-iris", ["a", "b"])
    records = [
        _serialised(np.array(code), np.array(mask)) for code, mask in zip(*expected, strict=True)
    ]
    Path("list.json").write_text(
        json.dumps(records, indent=2), encoding="utf-8-sig", newline="\r\n"
    )
    Path("lines.jsonl").write_text(
        f"\n{json.dumps(records[0])}\n \n{json.dumps(records[1] | {'id': 7})}", newline="\r\n"
    )
    objects = [
        SimpleNamespace(
            **{
                key: list(np.array(bits).reshape(2, 2, 16, 256).transpose(0, 2, 3, 1))
                for key, bits in zip(("iris_codes", "mask_codes"), pair, strict=True)
            }
        )
        for pair in zip(*expected, strict=True)
    ]
    assert read("lines.jsonl") == (["lines:2", "7"], expected)
    for form in (
        "list.json",
        records,
        objects,
        [{"error": None, "iris_template": item} for item in objects],
    ):
        assert read(form)[1] == expected
    gpuiris.enroll("g", "a.json", "b.json")
    assert gpuiris.identify("g", objects[1], threshold=0.3).hits.gallery_id.tolist() == ["b"]
    with pytest.raises(InputError, match=r"open-iris v2\.0"):
        gpuiris.enroll("g", records[0] | {"iris_code_version": "v2.0"})
    Path("lines.jsonl").write_text(f"{json.dumps(records[0])}\n{json.dumps(records[1])[:-50]}\n")
    with pytest.raises(InputError, match=r"lines\.jsonl: line 2"):
        gpuiris.enroll("g", "lines.jsonl")


@pytest.mark.parametrize("tool", TOOLS)
def test_mutated_files_give_a_result_or_a_clear_error(tool, here):
    written(tool, ["in/a"])
    random, refusals = np.random.default_rng(0), 0
    for path in list(Path("in").iterdir()):
        whole = path.read_bytes()
        for attempt in range(150):
            data, offset = (
                bytearray(whole),
                random.integers(len(whole) if attempt % 2 else min(200, len(whole))),
            )
            size = random.integers(1, 5)
            data[offset : offset + size] = [random.bytes(size), b"\xff" * size, b"", b"\0" * size][
                attempt % 4
            ]
            path.write_bytes(data if attempt % 7 else data[:offset])
            try:
                assert len(read(*Path("in").iterdir())[0]) == 1
            except InputError as error:
                assert "in/a" in str(error)  # noqa: PT017
                refusals += 1
        path.write_bytes(whole)
    assert refusals > 20


def test_files_that_claim_a_huge_shape(here):
    written("usit", ["a"])
    for side in (3000, 12_000, 1 << 30):
        data = bytearray(Path("a_code.png").read_bytes())
        data[16:24] = struct.pack(">II", side, side)
        data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
        Path("b_code.png").write_bytes(data)
        with pytest.raises(InputError, match=r"over the limit|too large"):
            read("b_code.png")
    savemat(
        "a.mat", {"template": np.zeros((2000, 2000), bool), "mask": [[0, 0]]}, do_compression=True
    )
    np.savez_compressed("a_tmpl.npz", np.zeros((7, 480, 512), bool))
    Path("a.jsonl").write_text("[" * (1 << 21))
    Path("deep.json").write_text("[" * 100_000)
    for name, message in (
        ("a.mat", "at most"),
        ("a_tmpl.npz", "limit"),
        ("a.jsonl", "limit"),
        ("deep.json", "cannot be read"),
    ):
        with pytest.raises(InputError, match=message):
            read(name)


def test_export_gives_back_what_was_enrolled(here, small_segments):
    arrays = people(300, columns=61)
    arrays["ids"] = np.array(["Łukasz", "007", *arrays["ids"][2:]])
    gpuiris.enroll("g", arrays, encoder="lg")
    gpuiris.remove("g", arrays["ids"][5])
    assert gpuiris.export("g", "out.npz") == 299
    with np.load("out.npz") as file:
        for name in ("codes", "masks", "ids", "subjects", "eyes"):
            stored = (
                file[name] if file[name].ndim == 1 else np.unpackbits(file[name], axis=-1, count=61)
            )
            assert (stored == np.delete(arrays[name], 5, axis=0)).all()
    gpuiris.enroll("again", "out.npz")
    assert gpuiris.info("again")["encoder"] == "lg"
