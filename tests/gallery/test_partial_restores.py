"""Files from every date of a registry's life, mixed and damaged at random, and then repaired."""

import random
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
from applicants import admit, application, covered, enrol_population
from conftest import shrink_calibration
from helpers import contents, write_marks
from holdings import holdings

import gpuiris
from gpuiris.core.errors import GalleryError

MIXTURES = 20


def _relabel(name, subject):
    Path("fix.csv").write_text(f"id,subject\n{name}-L,{subject}\n{name}-R,{subject}\n")
    gpuiris.relabel("g", "fix.csv")


def _decide(*rows):
    gpuiris.decide("g", write_marks("marks.csv", *rows))


CHANGES = [
    lambda: admit(application("ANN", 50), application("CAT", 51, 5), application("DAN", 6)),
    lambda: _relabel("P2-2-0", "wrong"),
    lambda: admit(covered(application("EVE", 52), 2), application("FAY", 53, 8)),
    lambda: _decide(("P5", "CAT", "different"), ("P6", "DAN", "same", "", "", "like P30")),
    lambda: _relabel("P2-2-0", "P2"),
    lambda: _decide(("P30", "P31", "same"), ("P1", "P20", "different")),
    lambda: admit(application("EVE", 52, visit=2), application("GUS", 9), application("HAL", 10)),
    lambda: gpuiris.enroll("g", application("P1", 1, tag="P1-1-0"), replace=True),
    lambda: gpuiris.remove("g", subject=["P30", "GUS"]),
    lambda: _decide(("P1", "P20", "undo"), ("P8", "FAY", "different")),
    lambda: gpuiris.remove("g", ["P3-3-0-L", "P35-35-0-R"]),
    lambda: admit(application("IDA", 54), application("JOE", 11)),
]


@dataclass
class Backup:
    files: dict
    holdings: dict


def _files():
    return {
        path.name: path.read_bytes() for path in Path("g").glob("*.*") if path.suffix != ".lock"
    }


def _restore(files):
    shutil.rmtree("g", ignore_errors=True)
    Path("g").mkdir()
    for name, content in files.items():
        Path("g", name).write_bytes(content)


@pytest.fixture(scope="module")
def backups(tmp_path_factory):
    """One from after each change, oldest first."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("life"))
        patch.setattr("gpuiris.gallery.manifest.MAX_SEGMENT_ROWS", 32)
        patch.setattr("gpuiris.gallery.manifest.MAX_HELD_SEGMENT_ROWS", 8)
        patch.setattr("gpuiris.gallery.register_tables.FILE_APPLICATIONS", 8)
        shrink_calibration(patch)
        made = []
        for change in (enrol_population, *CHANGES):
            change()
            made.append(Backup(_files(), holdings()))
        yield made


def _mixture(backups, chance):
    """A backup, less a file or two, with some files of others copied over it."""
    files = dict(chance.choice(backups).files)
    for name in chance.sample(sorted(files), chance.choice([0, 0, 1, 2])):
        del files[name]
    for other in chance.sample(backups, chance.randint(1, 3)):
        share = chance.choice([0.2, 0.6, 1])
        files |= {name: each for name, each in other.files.items() if chance.random() < share}
    return files


def _spoiled(files, chance):
    """A third of the time, a few bytes of one file are overwritten."""
    if chance.random() > 1 / 3:
        return files
    name = chance.choice(sorted(files))
    content = bytearray(files[name])
    # Most of a small HDF5 file is padding.
    start = chance.choice([index for index, byte in enumerate(content) if byte])
    content[start : start + 3] = b"???"
    return files | {name: bytes(content)}


def _latest_in(files, backups):
    """The newest backup of which the mixture has anything."""
    dates = (
        next(date for date, backup in enumerate(backups) if backup.files.get(name) == content)
        for name, content in files.items()
    )
    return backups[max(dates)]


def _assert_nothing_is_invented(repaired, found, latest):
    """What the journal shows to be gone stays gone, and what is lost is reported."""
    expected = latest.holdings
    assert len(expected["records"]) - len(found["records"]) == repaired.lost
    for number, record in found["records"].items():
        name, subject, eye, bits = expected["records"][number]
        assert record in [(name, subject, eye, bits), (name, "", 0, bits)]
        assert (record[1] != subject) == (name in repaired.unlabelled)
    assert found["held"].items() <= expected["held"].items()
    assert set(found["tombstones"]) <= set(expected["tombstones"])
    if expected["tombstones"]:
        assert not any(name in b"".join(contents("g").values()) for name in (b"P30", b"GUS"))


def check_a_mixture(backups, seed):
    chance = random.Random(seed)
    whole = _mixture(backups, chance)
    files, latest = _spoiled(whole, chance), _latest_in(whole, backups)
    has_journal = any("journal" in name for name, _ in files.items() & latest.files.items())
    _restore(files)
    try:
        outcome = "repaired" if gpuiris.repair("g").changed else "sound"
    except GalleryError as error:
        assert "without loss" in str(error) or "nothing says which" in str(error)  # noqa: PT017
        assert _files() == files
        assert files != whole or not latest.files.items() <= files.items()
    else:
        assert gpuiris.info("g", verify=True) and holdings() == latest.holdings
        return outcome
    try:
        repaired = gpuiris.repair("g", drop_missing=True)
    except GalleryError as error:
        assert "nothing says which" in str(error) and not has_journal  # noqa: PT017
        return "refused"
    assert gpuiris.info("g", verify=True) and repaired.causes
    if has_journal:
        _assert_nothing_is_invented(repaired, holdings(), latest)
    assert len(gpuiris.cases("g").cases) <= len(holdings()["held"])
    return "given up"


def test_a_repair_gives_the_latest_state_or_is_refused(backups):
    outcomes = Counter(check_a_mixture(backups, seed) for seed in range(MIXTURES))
    assert outcomes["repaired"] > 4 and outcomes["given up"] > 4


def test_marks_on_cleared_and_replaced_people_outlast_the_journal(backups):
    _restore({name: each for name, each in backups[-1].files.items() if "journal" not in name})
    assert not gpuiris.repair("g").causes and holdings() == backups[-1].holdings


def test_newer_marks_whose_journal_is_lost_are_kept(backups):
    older, newer = backups[5:7]
    _restore({name: each for name, each in newer.files.items() if "marks" in name} | older.files)
    with pytest.raises(GalleryError, match="no manifest or journal after generation 6"):
        gpuiris.repair("g")
    assert not gpuiris.repair("g", drop_missing=True).lost_marks and holdings() == newer.holdings


def test_an_erasure_that_only_the_register_knows_of_is_not_undone(backups):
    older, newer = backups[8:10]
    _restore({name: each for name, each in newer.files.items() if "register" in name} | older.files)
    gpuiris.repair("g", drop_missing=True)
    assert holdings() == newer.holdings and b"P30" not in b"".join(contents("g").values())


@pytest.mark.parametrize("kind", ["held", "register"])
def test_applicants_who_are_lost_can_be_sent_again(kind, backups):
    files = backups[1].files
    _restore({name: b"" if name.startswith(kind) else each for name, each in files.items()})
    with pytest.raises(GalleryError, match="cannot be read"):
        gpuiris.repair("g")
    repaired = gpuiris.repair("g", drop_missing=True)
    assert repaired.lost_applicants == (["CAT", "DAN"] if kind == "register" else [])
    assert gpuiris.info("g", verify=True)["held"] == 0
    again = admit(application("CAT", 51, 5), application("DAN", 6))
    assert {name: candidate for name, (_, candidate) in again.items()} == {"CAT": "P5", "DAN": "P6"}


@pytest.mark.parametrize(
    ("kind", "text"),
    [("held", b"JOE"), ("register", b"duplicate"), ("marks", b"P5"), ("journal", b"format")],
)
def test_a_flipped_bit_in_the_other_files_loses_nothing(kind, text, backups):
    files = backups[-1].files
    name = next(name for name in files if name.startswith(kind) and text in files[name])
    content = bytearray(files[name])
    content[content.index(text)] ^= 4
    _restore(files | {name: content})
    with pytest.raises(GalleryError, match="is damaged"):
        gpuiris.info("g", verify=True)
    assert gpuiris.repair("g").changed and gpuiris.info("g", verify=True)
    assert holdings() == backups[-1].holdings
