"""The register: whoever is held back is remembered, and marks are about people and evidence."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from applicants import (
    SEARCH,
    admit,
    application,
    covered,
    enrol_population,
    enrolled_names,
    save_marks,
    shown_pairs,
    together,
)
from helpers import contents, part, rows_of, write_marks

import gpuiris
from gpuiris.core.errors import InputError
from gpuiris.gallery.register import Register

pytestmark = pytest.mark.usefixtures("small_calibration")

NEW = ("new", "")
CAT = application("CAT", 50, 5)  # one eye matches P5's, as by chance


@pytest.fixture(scope="module")
def population(tmp_path_factory):
    enrol_population(folder := tmp_path_factory.mktemp("population") / "g")
    return folder


@pytest.fixture(autouse=True)
def gallery(here, population):
    shutil.copytree(population, "g")


def decide(*rows):
    return gpuiris.decide("g", write_marks("marks.csv", *rows))


def open_cases():
    return {row["subject"]: (row["decision"], row["reason"]) for row in gpuiris.cases("g").cases}


def test_later_applicants_are_searched_against_the_held():
    first = admit(CAT, application("P7", 51), covered(application("ANN", 52)))
    assert first == {"CAT": ("duplicate", "P5"), "P7": ("review", ""), "ANN": ("recapture", "")}
    later = admit(*(application(f"as {n}", n, visit=2) for n in (50, 51, 52)))
    assert list(later.values()) == [("review", name) for name in ("CAT", "P7", "ANN")]
    assert gpuiris.info("g", verify=True)["held"] == 6
    assert gpuiris.info("g")["templates"] == gpuiris.export("g", "all.npz") == 80
    gpuiris.cases("g", "cases")
    rows = rows_of("cases/cases.csv")
    assert list(rows[0]) == ["subject", "decision", "candidate", "score", "reason", "applied"]
    assert [(row["decision"], row["candidate"]) for row in rows] == [*(first | later).values()]
    # Clearing the first makes a duplicate of the second.
    assert decide(("P5", "CAT", "different")).enrolled == ["CAT"]
    assert open_cases()["as 50"] == ("duplicate", "one eye matches")


def test_a_repeat_is_known_by_its_ids_and_bits_in_any_batch():
    ann, bob, cy = (application(name, n) for name, n in (("ANN", 51), ("BOB", 52), ("CY", 53)))
    assert admit(ann, CAT, bob) == {"ANN": NEW, "CAT": ("duplicate", "P5"), "BOB": NEW}
    shuffled = part(together(bob, cy, CAT, ann), [7, 0, 2, 4, 6, 5, 3, 1])
    assert admit(shuffled) == {"ANN": NEW, "BOB": NEW, "CY": NEW, "CAT": ("duplicate", "P5")}
    aliases = admit(application("alias", 51), application("tom", 50, 5))
    assert aliases == {"alias": ("duplicate", "ANN"), "tom": ("duplicate", "CAT")}
    assert enrolled_names() == ["ANN", "BOB", "CY"] and gpuiris.info("g")["held"] == 3


def test_a_recapture_supersedes_and_keeps_its_place_in_line():
    first = covered(application("ANN", 51))
    assert admit(first, covered(application("BOB", 52), eyes=2))["BOB"] == ("recapture", "")
    assert admit(application("thief", 51, visit=3)) == {"thief": ("review", "ANN")}
    again = admit(application("ANN", 51, visit=2), application("BOB", 52, visit=2))
    assert again == {"ANN": NEW, "BOB": NEW} and admit(first) == {"ANN": NEW}
    assert open_cases() == {"thief": ("duplicate", "both eyes match")}
    states = [each["state"] for each in gpuiris.show("g", "ANN")["applications"]]
    assert states == ["superseded", "enrolled"]


def test_applying_again_sheds_neither_a_match_nor_an_eye():
    admit(CAT)
    tilted = application("CAT", 50, 5, tag="beyond the shifts that are searched")
    tilted |= {bits: np.roll(tilted[bits], 30, axis=-1) for bits in ("codes", "masks")}
    assert admit(tilted) == {"CAT": ("review", "P5")} and gpuiris.info("g")["held"] == 1
    assert decide(("P5", "CAT", "different")).enrolled == ["CAT"]
    admit(application("DAN", 6, 51))
    decide(("P6", "DAN", "same"))
    for eye in (0, 1):
        assert admit(part(application("DAN", 6, 51, visit=2), [eye]))["DAN"] != NEW
    halves = application("DAN", 6, 51) | {"subjects": np.array(["left", "right"])}
    assert NEW not in admit(halves, application("other", 51, visit=3)).values()


def test_erasing_an_applicant_frees_neither_those_who_matched_nor_the_victims_captures():
    admit(application("DAN", 6, 51), application("copy", 7, visit=0))
    admit(application("EVE", 51, visit=2))
    gpuiris.remove("g", application=[1, 2])
    assert not gpuiris.decide("g").enrolled
    assert admit(application("another copy", 7, visit=0)) == {"another copy": ("duplicate", "P7")}


def test_a_second_eye_reopens_a_pair_whose_sides_are_not_labelled():
    def unlabelled(captures):
        return {name: column for name, column in captures.items() if name != "eyes"}

    gpuiris.enroll("g", unlabelled(application("ANN", 51, visit=0)), allow_mismatch=True)
    admit(unlabelled(covered(application("BOB", 52, 51))))
    decide(("ANN", "BOB", "different"))
    assert admit(unlabelled(application("BOB", 51))) == {"BOB": ("review", "ANN")}
    with pytest.raises(InputError, match="with their `eyes`"):
        admit(unlabelled(application("CY", 51)), eyes="both")


def test_an_old_row_follows_its_applicant_and_spares_a_namesake():
    admit(application("P7", 50, 5), application("DAN", 6))
    taken, dan = shown_pairs()
    admit(application("CAT", 50, 5))
    gpuiris.remove("g", subject="DAN")
    admit(application("DAN", 52))
    typed = dan | {"mark": "same", "evidence": "", "application_b": 0}
    result = gpuiris.decide("g", save_marks("m.csv", [taken | {"mark": "different"}, typed]))
    assert (result.enrolled, result.taken, len(result.skipped)) == (["CAT"], 1, 1)


def test_people_who_shared_a_placeholder_are_admitted_under_their_own_names():
    assert admit(*(application("-1", n) for n in (5, 51, 52))) == {"-1": ("duplicate", "P5")}
    assert admit(application("N51", 51)) == {"N51": ("duplicate", "-1")}
    named = admit(*(application(f"N{n}", n) for n in (5, 51, 52)))
    assert named == {"N5": ("duplicate", "P5"), "N51": NEW, "N52": NEW}
    assert list(open_cases()) == ["N5"]


@pytest.mark.parametrize("tag", ["P7-51-1", "other ids"])
def test_a_taken_name_is_settled_by_giving_another(tag):
    admit(application("P7", 51))
    assert admit(application("P7b", 51, tag=tag)) == {"P7b": NEW} and not open_cases()
    assert admit(application("P7", 51)) == {"P7": ("duplicate", "P7b")}


def test_a_repeated_id_holds_only_its_applicants():
    twice = application("twice", 53) | {"ids": np.array(["x", "x"])}
    batch = [application("ANN", 51, tag="k"), application("BOB", 52, tag="k"), twice]
    decided = admit(*batch, *[application("CY", 54)] * 2)
    assert [decision for decision, _ in decided.values()] == ["new", "review", "review", "new"]
    assert gpuiris.info("g")["templates"] == 84


@pytest.mark.parametrize("sides", [True, False])
def test_several_people_under_one_name_are_for_review(sides):
    many = together(*(application("-1", n) for n in (51, 52, 53)))
    one = together(*(application("ANN", 54, visit=visit) for visit in (1, 2, 3)))
    if not sides:
        del many["eyes"], one["eyes"]
    assert admit(many, one) == {"-1": ("review", ""), "ANN": NEW}
    gpuiris.enroll("g", many, allow_mismatch=True)
    subjects = gpuiris.dedup("g", threshold=0.33).subjects
    assert subjects.subject[subjects.decision != "unique"].tolist() == ["-1"]


def test_a_mark_is_about_the_evidence_that_the_reviewer_saw():
    admit(covered(application("CAT", 50, 5)))
    (row,) = shown_pairs()
    assert row["other_unusable"]
    sheet = save_marks("saved.csv", [row | {"mark": "different", "reviewer": "ana"}])
    # The applicant is back with both of P5's eyes before the mark is applied.
    assert admit(application("CAT", 5, visit=2)) == {"CAT": ("duplicate", "P5")}
    assert not gpuiris.decide("g", sheet).enrolled
    assert open_cases()["CAT"] == ("review", "marked different, but the match has become stronger")
    assert not decide(("P5", "CAT", "same", "ben")).disputed and not open_cases()


@pytest.mark.parametrize("typed", [True, False])
def test_a_mark_on_one_eye_does_not_clear_the_other(typed):
    admit(application("P7", 5, 50))  # held for the name too, so that the mark enrols nobody
    (row,) = shown_pairs()
    row |= {"mark": "different"} | ({"evidence": ""} if typed else {})
    gpuiris.decide("g", save_marks("saved.csv", [row]))
    # The same right eye, and now P5's right eye given as the left.
    other_eye = part(application("P7", 5), [1]) | {"eyes": np.array(["L"])}
    admit(other_eye, part(application("P7", 50, visit=2), [1]))
    assert [each["mark"] for each in shown_pairs()] == ["reopened"]


def test_each_applicant_is_searched_again_by_their_own_settings():
    admit(CAT)
    gpuiris.enroll("g", application("meanwhile", 50, 51, visit=2), allow_mismatch=True)
    score = gpuiris.cases("g").cases.score[0]
    admit(application("ANN", 52), eyes="both", score="raw")
    assert gpuiris.cases("g").cases.score[0] == score
    assert not decide(("P5", "CAT", "different")).enrolled


def test_a_mark_outlives_a_recapture_and_never_passes_to_a_namesake():
    admit(covered(application("CAT", 50, 5)), application("DAN", 6))
    assert not decide(("P5", "CAT", "different"), ("P6", "DAN", "same")).enrolled
    assert admit(application("CAT", 50, 5, tag="again")) == {"CAT": NEW}
    assert admit(application("DAN", 52)) == {"DAN": NEW}
    assert not len(gpuiris.dedup("g", threshold=0.33).duplicates)
    # The closed application is still searched.
    assert [each["state"] for each in gpuiris.show("g", "P6")["attempts"]] == ["closed"]
    # In dedup too, more matching eyes reopen the pair.
    more = application("CAT", 5, visit=3)
    gpuiris.enroll("g", more, same_subjects=True, allow_mismatch=True)
    result = gpuiris.dedup("g", threshold=0.33)
    assert result.duplicates.mark.tolist() == ["reopened"]
    assert set(result.subjects.subject[result.subjects.decision == "review"]) == {"P5", "CAT"}


def test_disputed_and_contradicted_pairs_clear_nobody():
    admit(CAT, application("BOB", 50, 5, visit=2), covered(application("ANN", 52)))
    result = decide(("P5", "CAT", "different"))
    assert not result.enrolled and result.contradicted == [("P5", "CAT")]
    decide(("P9", "ANN", "same", "ana"), ("P9", "ANN", "different", "ben"))
    assert admit(application("ANN", 52, visit=2)) == {"ANN": ("review", "P9")}
    assert decide(("P9", "ANN", "undo", "ana")).enrolled == ["ANN"]
    assert decide(("CAT", "BOB", "same"), ("P5", "BOB", "different")).enrolled == ["CAT"]


def test_two_applicants_marked_the_same_can_be_marked_again():
    assert admit(application("ANN", 51), application("BOB", 51, 52, visit=2))["BOB"][1] == "ANN"
    assert decide(("ANN", "BOB", "same")).open == 0
    assert decide(("ANN", "BOB", "different")).enrolled == ["BOB"]


def test_one_person_who_applies_twice_and_matches_once_gets_no_second_identity():
    first, second = application("ANN", 51), application("BOB", 51, visit=2)
    second = together(second, part(application("BOB", 5, tag="third eye"), [1]))
    assert admit(first, second) == {"ANN": ("review", "P5"), "BOB": ("duplicate", "P5")}


def test_whoever_is_cleared_is_searched_again():
    admit(CAT)
    gpuiris.enroll("g", application("meanwhile", 50, visit=2), allow_mismatch=True)
    assert not decide(("P5", "CAT", "different")).enrolled
    assert gpuiris.cases("g").cases.candidate.tolist() == ["meanwhile"]


def test_the_first_decision_stays_in_the_history():
    score = gpuiris.admit("g", CAT, output="night", **SEARCH).decisions.score[0]
    decide(("P5", "CAT", "different", "mallory"))
    assert admit(CAT, output="night") == {"CAT": NEW}
    (attempt,) = gpuiris.show("g", "P5")["attempts"]
    assert [attempt] == gpuiris.show("g", "CAT")["applications"]
    history = [(each["command"], each["decision"], each["score"]) for each in attempt["history"]]
    assert history == [("admit", "duplicate", score), ("decide", "new", None)]


def test_a_flood_is_stored_in_proportion_to_its_size():
    decided = admit(*(application(f"copy {n}", 51) for n in range(120)))
    assert [decision for decision, _ in decided.values()] == ["new"] + ["duplicate"] * 119
    register = Register.latest("g")
    assert len(register.matches) < 13 * 240 and not register.marks


def test_the_held_are_searched_through_an_index_too(monkeypatch):
    monkeypatch.setattr("gpuiris.linkage.admission.matching.EXHAUSTIVE_RECORDS", 0)
    monkeypatch.setattr("gpuiris.gallery.manifest.MAX_HELD_SEGMENT_ROWS", 8)
    monkeypatch.setattr("gpuiris.gallery.register_tables.FILE_APPLICATIONS", 8)
    admit(*(application(f"P{n}", 63 + n) for n in range(11)), method="cascade")
    later = admit(*(application(f"as {n}", 63 + n, visit=2) for n in range(11)), method="cascade")
    assert list(later.values()) == [("review", f"P{n}") for n in range(11)]


def test_held_applications_are_erased_by_age_by_number_and_by_name():
    admit(CAT, application("P7", 51), application("rejected", 6))
    with pytest.raises(InputError, match="takes a date"):
        gpuiris.remove("g", held_before="last week")
    assert gpuiris.remove("g", held_before="2020-01-01") == 0
    (namesake,) = gpuiris.show("g", "P7")["applications"]
    assert gpuiris.remove("g", application=namesake["application"]) == 2
    assert len(gpuiris.show("g", "P7")["records"]) == 2
    assert gpuiris.remove("g", subject="rejected") == 2 and list(open_cases()) == ["CAT"]
    assert gpuiris.remove("g", held_before="2999-01-01") == 2 and gpuiris.info("g")["held"] == 0
    stored = b"".join(contents("g").values())
    assert b"CAT-" not in stored and b"rejected" not in stored
    assert np.packbits(CAT["codes"][0]).tobytes() not in stored


def test_a_batch_that_comes_again_does_not_bring_back_an_erased_person():
    first, ann = covered(application("ANN", 51)), application("ANN", 51, visit=2)
    alias = application("alias", 51, visit=3)
    for each in (first, ann, alias):
        admit(each)
    gpuiris.remove("g", subject="ANN")
    assert admit(first) == admit(ann) == admit(application("other", 51, visit=2)) == {}
    assert admit(alias) == {"alias": ("duplicate", "[erased]")}
    assert not gpuiris.decide("g").enrolled and not enrolled_names()
    assert admit(alias, allow_erased=True) == {"alias": NEW}
    assert admit(ann, allow_erased=True) == {"ANN": ("duplicate", "alias")}


def test_replacing_the_record_that_matched_clears_nobody():
    admit(CAT)
    better = application("P5", 5, visit=3, tag="P5-5-0")
    gpuiris.enroll("g", better, replace=True, allow_mismatch=True)
    assert not gpuiris.decide("g").enrolled and open_cases()["CAT"][0] == "review"


def test_a_gallery_object_and_lists_of_paths():
    for name, person in (("ANN", 51), ("BOB", 52)):
        np.savez(name, **application(name, person))
    held_open = gpuiris.Gallery("g")
    result = gpuiris.admit(held_open, ["ANN.npz", Path("BOB.npz")], **SEARCH)
    assert result.decisions.decision.tolist() == ["new", "new"]
    found = gpuiris.identify(held_open, ["ANN.npz", "BOB.npz"], **SEARCH)
    assert found.hits.gallery_subject.tolist() == ["ANN", "ANN", "BOB", "BOB"]
    assert gpuiris.decide(held_open, [write_marks("m.csv", ("ANN", "BOB", "same"))]).taken == 1
