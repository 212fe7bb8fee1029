"""The results that have been made from a gallery, so that an erasure can find them."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpuiris.core.erasure import ERASED, Redactor
from gpuiris.core.progress import log
from gpuiris.core.replacement import drafts_of
from gpuiris.gallery.state_files import StateFiles, is_read_only
from gpuiris.gallery.store import fingerprint

KIND = "result"


@dataclass(frozen=True)
class ListedResult:
    """`path` is where it is, or else where it was written. With `end`, it holds only records whose
    enrolment numbers are less. `places` has each form of the path, with its check."""

    path: Path
    end: int | None
    places: list[list[str]]


def _check(path: str) -> str:
    """Tells a path from its neighbours once a name has been struck from it."""
    return fingerprint(path)[:4]


class ResultList:
    """A path is kept both relative to the gallery and absolute, so that the gallery may be moved
    with its results or without them."""

    def __init__(self, gallery: Path) -> None:
        self._gallery, self._state = gallery.resolve(), StateFiles(gallery)

    def relative(self, result: Path) -> str:
        return os.path.relpath(result.resolve(), self._gallery)

    def add(self, result: Path, end: int | None = None) -> None:
        """Call this before anything is written to `result`."""
        places = [[path, _check(path)] for path in (self.relative(result), str(result.resolve()))]
        try:
            self._state.write(KIND, places, [places, end])
        except OSError as error:
            if not is_read_only(error):
                raise
            log.warning(f"The gallery is read-only, so --scrub-all will not know of {result}.")

    def forget(self, result: ListedResult) -> None:
        self._state.delete(KIND, result.places)

    def _find(self, place: str, check: str) -> Iterator[Path]:
        """A result whose writer was killed may be only drafts."""

        def matching(pattern: str | Path) -> list[str]:
            return glob.glob(str(pattern), root_dir=self._gallery)  # noqa: PTH207 - may be absolute

        pattern = "*".join(map(glob.escape, place.split(ERASED)))
        drafts = map(Path, matching(drafts_of(Path(pattern))))
        found = matching(pattern) + [str(path.with_name(path.stem[1:])) for path in drafts]
        return ((self._gallery / path).resolve() for path in found if _check(path) == check)

    def read(self) -> list[ListedResult]:
        results = []
        for places, end in self._state.read_all(KIND):
            found = (path for place in places for path in self._find(*place))
            results.append(ListedResult(next(found, Path(places[-1][0])), end, places))
        return results

    def redact(self, redactor: Redactor) -> None:
        """Strike erased names from the paths. The results can still be found."""
        for places, end in self._state.read_all(KIND):
            redacted = [[redactor.redact(place), check] for place, check in places]
            if redacted != places:
                self._state.write(KIND, redacted, [redacted, end])
                self._state.delete(KIND, places)
