"""Labels that stand for no value. Taken as a subject's name, one would fuse many people."""

import numpy as np

from gpuiris.core.templates import Array

# How pandas, R, MATLAB, databases, spreadsheets and people write that a value is missing.
_MISSING = {
    *("", "na", "n/a", "n.a.", "nan", "-nan", "nat", "none", "null", "(null)", "\\n", "[]"),
    *("<na>", "<null>", "<missing>", "<undefined>", "missing", "undefined", "unknown"),
    *("#n/a", "#n/a n/a", "#na", "#nv", "#null!", "#ref!", "#value!", "#name?", "#num!", "#div/0!"),
    *("1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan", "-", "--", "?", "."),
}
_NAMES_OF_PEOPLE = {"Na", "Nan", "Nat", "Null"}
_FIRST_BYTES = [ord(case) for text in _MISSING for case in (text[:1] + text[:1].upper() + " \t")]


def is_missing(text: str) -> bool:
    text = text.strip()
    return text.lower() in _MISSING and text not in _NAMES_OF_PEOPLE


def without_missing(subjects: Array) -> Array:
    """UTF-8 byte strings, with each missing value made empty."""
    first_bytes = subjects.astype("S1").view(np.uint8)
    possible = np.unique(subjects[np.isin(first_bytes, _FIRST_BYTES)])
    missing = [subject for subject in possible.tolist() if is_missing(subject.decode())]
    return np.where(np.isin(subjects, missing), b"", subjects) if missing else subjects
