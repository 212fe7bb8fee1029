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


def lost_text(row: Results) -> str:
    """Such as '0.34% (0.10 to 0.81%)'."""
    low, high = row["matches_lost_interval"]
    if row["method"] == "exhaustive":
        return "none"
    if row["matches_lost"] is None:
        return "unknown"
    return f"{percent(row['matches_lost'])} ({percent(low)[:-1]} to {percent(high)})"


def pays_text(row: Results, unit: str = "seconds") -> str:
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


def _for_larger_galleries(safe: list[Results]) -> list[str]:
    """Names the index that loses least, among those that pay at some size."""
    paying = [row for row in safe if row["pays_from"]["seconds"]["enrolled"]]
    if not paying:
        return []
    row = min(paying, key=lambda row: row["matches_lost"])
    evidence = f"it {_losing(row)}, and pays from {pays_text(row)}"
    return [f"For a large gallery, try {row['label']}: {evidence}."]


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
        reasons = [f"{speed}, and {_losing(best)}."]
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
        "recommended": recommended,
        "too_small_for_speed": size_note is not None,
        "headline": f"Use {recommended} for {results['split']['enrolled']:,} enrolled eyes "
        f"on the {backend} backend.",
        "reasons": reasons,
        "labels": _label_note(results),
        "size": size_note,
        "threshold": _threshold_note(results),
        "failures": _failure_note(results),
    }
