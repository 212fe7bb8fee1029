"""The answer of an evaluation, in the words that the terminal and the report share."""

from typing import Any

from gpuiris.search.settings import DEFAULT_FPIR

Results = dict[str, Any]

# An index is recommended only if it keeps to both.
MAX_LOSS, MIN_SPEED_UP = 0.001, 1.5
# Below either of these, a search's fixed costs hide what an index saves.
MIN_ENROLLED, MIN_BATCH_SECONDS = 10_000, 0.05
SUGGESTED_SIZES = (100_000, 1_000_000)


def percent(share: float | None) -> str:
    if share is None:
        return "unknown"
    return f"{share:.2%}" if share == 0 or share >= 1e-4 else "<0.01%"


def times(ratio: float) -> str:
    return f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.2g}"


def rate_text(rate: float | None, interval: list[float]) -> str:
    """Such as '0.34% (0.10 to 0.81%)'."""
    if rate is None:
        return "unknown"
    return f"{percent(rate)} ({percent(interval[0])[:-1]} to {percent(interval[1])})"


def lost_text(row: Results) -> str:
    if row["method"] == "exhaustive":
        return "none"
    return rate_text(row["matches_lost"], row["matches_lost_interval"])


def index_size_text(row: Results) -> str:
    """Such as '56 MB'; empty for a method that has no index, or does not give its size."""
    if not row["index_bytes"]:
        return ""
    megabytes = row["index_bytes"] / 1e6
    return f"{times(megabytes / 1000)} GB" if megabytes >= 1000 else f"{times(megabytes)} MB"


def build_text(row: Results) -> str:
    """The time to tune the method and build its index."""
    if row["method"] == "exhaustive":
        return ""
    return f"{times(row['build_seconds'])} s" if row["build_seconds"] >= 0.01 else "<0.01 s"


def break_even_text(row: Results, unit: str = "seconds") -> str:
    """The gallery size from which the row costs less than exhaustive search."""
    pays = row["pays_from"].get(unit)
    if pays is None:
        return ""
    if pays["enrolled"] is None:
        return "not in sight"
    if pays["enrolled"] == row["workload"]["by_size"][0]["enrolled"]:
        return f"{pays['enrolled']:,} eyes or fewer"
    rounded = round(float(f"{pays['enrolled']:.2g}"))
    return f"about {rounded:,} eyes" + (" (extrapolated)" if pays["extrapolated"] else "")


def _losing(row: Results) -> str:
    lost = row["matches_lost"]
    return f"lost {percent(lost)} of the matches" if lost else "lost no match"


def _fastest(rows: list[Results]) -> Results | None:
    return max(rows, key=lambda row: row["speed_up"], default=None)


def _index_cost(row: Results, baseline: Results) -> str:
    """For a method that is faster than exhaustive search."""
    saved_seconds = 1 / baseline["probes_per_second"] - 1 / row["probes_per_second"]
    probes = max(1, round(float(f"{row['build_seconds'] / saved_seconds:.2g}")))
    size = f" of {index_size_text(row)}" if row["index_bytes"] else ""
    return (
        f"Its index{size} took {build_text(row)} to build, which it saves again in about "
        f"{probes:,} {'probe' if probes == 1 else 'probes'}."
    )


def _for_larger_galleries(safe: list[Results]) -> list[str]:
    """Names the index that loses least, among those that gain on exhaustive search with size."""
    gaining = [row for row in safe if row["pays_from"]["seconds"]["enrolled"]]
    if not gaining:
        return []
    row = min(gaining, key=lambda row: row["matches_lost"])
    return [
        f"For a far larger gallery, evaluate {row['label']} at that size: here it {_losing(row)}."
    ]


def _recommend(results: Results, too_small: bool) -> tuple[str, list[str]]:
    """The label of the method to use, and the reasons."""
    baseline, *others = results["methods"]
    # The thesis's modes cannot be used outside an evaluation.
    indexes = [row for row in others if not row["thesis_mode"]]
    if not baseline["matches"]["exhaustive"]:
        return baseline["label"], ["It matched no mate, so no index can be judged on this data."]
    if not indexes:
        return baseline["label"], ["No method that a search can use was compared with it."]
    # A method that compares as many bits as exhaustive search can seem faster only by chance.
    safe = [
        row for row in indexes if row["matches_lost"] <= MAX_LOSS and row["workload_fraction"] != 1
    ]
    best = _fastest([row for row in safe if row["speed_up"] >= MIN_SPEED_UP])
    if too_small:
        rate = baseline["probes_per_second"]
        reason = f"It loses nothing, and at this size searches {rate:,.0f} probes a second."
        return baseline["label"], [reason, *_for_larger_galleries(safe)]
    if best:
        speed = f"It is {times(best['speed_up'])} times as fast as exhaustive search"
        reasons = [f"{speed}, and {_losing(best)}.", _index_cost(best, baseline)]
    else:
        reasons = [
            f"No index was {MIN_SPEED_UP:g} times as fast while losing at most {MAX_LOSS:.1%} "
            "of the matches.",
            *_for_larger_galleries(safe),
        ]
    chosen, fastest = best or baseline, _fastest(indexes)
    if fastest and fastest["speed_up"] >= MIN_SPEED_UP and fastest["matches_lost"] > MAX_LOSS:
        reasons.append(
            f"{fastest['label']} is {times(fastest['speed_up'])} times as fast as exhaustive "
            f"search, but {_losing(fastest)}."
        )
    return chosen["label"], reasons


def _size_note(results: Results) -> str | None:
    """Says so if the gallery is too small to judge speed."""
    enrolled, baseline = results["split"]["enrolled"], results["methods"][0]
    batch_seconds = baseline["workload"]["timed_probes"] / baseline["probes_per_second"]
    takes_long_enough = batch_seconds >= MIN_BATCH_SECONDS or enrolled >= SUGGESTED_SIZES[-1]
    if enrolled >= MIN_ENROLLED and takes_long_enough:
        return None
    note = (
        f"A gallery of {enrolled:,} eyes is too small to judge speed: fixed costs hide what an "
        "index saves, and it may lose more in a large one."
    )
    usual, largest = SUGGESTED_SIZES
    options = f"--enrolled {usual if 4 * enrolled <= usual else largest}"
    if results["split"]["distractors"] and not results["data"]["spliced_distractors"]:
        options += " and no --distractors"
    return f"{note} To fill it with distractors made from this data, run again with {options}."


def _label_note(results: Results) -> str | None:
    errors, check = results["label_errors"], results["label_check"]
    if not errors:
        return None
    pairs = "1 pair of eyes matches" if len(errors) == 1 else f"{len(errors):,} pairs of eyes match"
    note = f"{pairs} under different labels, so the labels are probably wrong."
    if results["settings"]["merge_labels"]:
        return f"{note} Each pair was merged into one eye."
    note += " They count as false matches, which spoils the error rates"
    if check["fnir_without_them"]:
        as_given = results["methods"][0]["irex"]["one_eye"]["fnir"]["0.001"]
        note += (
            f": with one false match allowed in 1,000 searches, exhaustive search finds "
            f"{1 - as_given:.1%} of the mates, but {1 - check['fnir_without_them']['0.001']:.1%} "
            "without these subjects' probes"
        )
    return f"{note}. Check them, then correct the labels or pass --merge-labels."


def _threshold_note(results: Results) -> str:
    settings, templates = results["settings"], results["data"]["templates"]
    threshold = results["methods"][0]["operating_point"]["threshold"]
    origin = (
        "as given"
        if settings["threshold"] is not None
        else f"derived for an FPIR of {settings['fpir'] or DEFAULT_FPIR:g} among the "
        f"{results['split']['enrolled']:,} enrolled eyes"
    )
    note = f"A match is a score of at most {threshold:g}, {origin}."
    if results["label_check"]["threshold"] == threshold:
        return note
    return (
        f"{note} The labels were checked at {results['label_check']['threshold']:g}, the default "
        f"for all {templates:,} templates, which is what dedup prints for them. A default "
        "threshold tightens as the gallery grows, since each record is another chance of a "
        "false match."
    )


def _miss_note(results: Results) -> str:
    """What a real run would miss. A rate at a fixed FPIR is at another, looser threshold."""
    baseline, rules = results["methods"][0], results["eye_rules"]
    errors = baseline["irex"]["one_eye"]["at_threshold"]
    note = (
        f"At the threshold that a run would use, {baseline['operating_point']['threshold']:g}, "
        f"exhaustive search misses {rate_text(errors['fnir'], errors['fnir_interval'])} of the "
        "enrolled eyes."
    )
    if rules is None:
        return note
    together = rate_text(rules["together"]["missed"], rules["together"]["missed_interval"])
    return (
        f"{note} Of people who give both eyes it misses {together} by the default rule, --eyes "
        f"together; {percent(rules['either']['missed'])} by --eyes either; and "
        f"{percent(rules['both']['missed'])} by --eyes both."
    )


def _beats_exhaustive(row: Results, baseline: Results) -> bool:
    """On any rate that is not taken at the run's threshold."""

    def successes(each: Results) -> list[float]:
        errors = [each["irex"][eyes] for eyes in ("one_eye", "two_eyes") if each["irex"][eyes]]
        found = [1 - fnir for by_eyes in errors for fnir in by_eyes["fnir"].values()]
        return [*found, *each["tpir"].values(), *each["cmc"]]

    pairs = zip(successes(row), successes(baseline), strict=True)
    return any(ours > theirs + 1e-9 for ours, theirs in pairs)


def _ranking_note(results: Results) -> str | None:
    """Explains why an index can seem more accurate than the search that it approximates."""
    baseline, *others = results["methods"]
    above = [r["label"] for r in others if not r["thesis_mode"] and _beats_exhaustive(r, baseline)]
    if not above:
        return None
    return (
        f"Some rates at a fixed FPIR or rank are better for {', '.join(above[:3])} than for "
        "exhaustive search. An index drops most impostors unscored, so a weak mate that it keeps "
        "has fewer rivals, and the same FPIR allows a looser threshold. A run gains nothing from "
        "that: at its threshold, an index finds only matches that exhaustive search finds too."
    )


def _failure_note(results: Results) -> str:
    failures, templates = results["failures_to_enrol"], results["data"]["templates"]
    note = f"Failures to enrol (no usable code): {failures['count']:,} of {templates:,} templates"
    if not failures["count"]:
        return f"{note}."
    both = failures["two_eye_rate"]
    return (
        f"{note}, or {percent(failures['rate'])}"
        + ("" if both is None else f"; with two eyes, {percent(both)}")
        + ". A mated search that needs one counts as a miss, for every method."
    )


def conclude(results: Results) -> Results:
    size_note = _size_note(results)
    recommended, reasons = _recommend(results, too_small=size_note is not None)
    backend = results["backend"].split()[0]
    return {
        "misses": _miss_note(results),
        "recommended": recommended,
        "too_small_for_speed": size_note is not None,
        "headline": f"Use {recommended} for {results['split']['enrolled']:,} enrolled eyes "
        f"on the {backend} backend.",
        "reasons": reasons,
        "labels": _label_note(results),
        "size": size_note,
        "ranking": _ranking_note(results),
        "threshold": _threshold_note(results),
        "failures": _failure_note(results),
    }
