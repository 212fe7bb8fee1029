"""The scrubs of a `remove`: which results they cover, and what is left undone.

Once a person is erased, the gallery no longer knows their ids and former names. So those are noted
beforehand, and the note is deleted when the scrubs are done. Any later `remove` finishes them.
"""

import errno
import os
from dataclasses import dataclass
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any, Self

import numpy as np

from gpuiris.core.errors import BusyError, GalleryError, GpuirisError, InputError, NotScrubbedError
from gpuiris.core.progress import log
from gpuiris.core.templates import Array
from gpuiris.gallery import Gallery
from gpuiris.gallery.numbering import HELD
from gpuiris.gallery.register import Register
from gpuiris.gallery.result_list import ResultList
from gpuiris.linkage.results.erased import Erased
from gpuiris.linkage.results.scrubbing import Scrubber, require_result

NOTE = ("scrubs", None)  # its kind and key among the gallery's state
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _exists(path: Path) -> bool:
    return os.access(path, os.F_OK)  # Path.exists raises if a parent cannot be read


def _may_pass(error: Exception) -> bool:
    """Whether it is a full disk, or another writer."""
    return isinstance(error, BusyError) or getattr(error, "errno", 0) in NO_ROOM


@dataclass(frozen=True)
class Scrub:
    """`number` is that of one of the records that go, and shows whether they have gone. With
    `everywhere`, it covers all the listed results as well as `results`."""

    erased: Erased
    number: int | None
    results: list[Path]
    everywhere: bool

    def to_json(self) -> dict[str, Any]:
        erased = [
            sorted(self.erased.ids),
            sorted(self.erased.subjects),
            sorted(self.erased.unnamed),
        ]
        return vars(self) | {"erased": erased, "results": list(map(str, self.results))}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        erased, results = Erased(*map(set, stored["erased"])), list(map(Path, stored["results"]))
        return cls(erased, stored["number"], results, stored["everywhere"])


class Scrubs:
    """Those that are unfinished, in a gallery whose lock is held."""

    def __init__(self, register: Register) -> None:
        self._gallery, self._list = register.gallery.path, ResultList(register.gallery.path)
        self._state = register.gallery.state
        self._faults: list[str] = []
        self._may_pass = False
        self._scrubs = [
            scrub
            for scrub in map(Scrub.from_json, self._state.read(*NOTE) or ())
            if scrub.number is None or register.living(np.array([scrub.number])) != scrub.number
        ]

    def _erased(self) -> Erased:
        return reduce(or_, (scrub.erased for scrub in self._scrubs), Erased())

    def _given(self) -> set[Path]:
        return {path for scrub in self._scrubs for path in scrub.results}

    def _everywhere(self) -> bool:
        return any(scrub.everywhere for scrub in self._scrubs)

    def unfinished_labels(self) -> set[str]:
        return self._erased().labels

    def begin(self, scrub: Scrub) -> None:
        """Call this before the gallery changes."""
        self._list.redact(scrub.erased.redactor)
        if scrub.results or scrub.everywhere or self._scrubs:
            self._scrubs.append(scrub)
            self._state.write(*NOTE, [each.to_json() for each in self._scrubs])

    def name_the_others(self, gone: Array) -> None:
        """Warn of the results that may hold the records that are `gone`, and are not scrubbed."""
        first = 0 if not len(gone) or gone.max() >= HELD else gone.min()
        listed = () if self._everywhere() else self._list.read()
        others = {each.path for each in listed if each.end is None or first < each.end}
        if others := others - self._given():
            log.warning(
                "These results may still hold them. To clean them, repeat the command with "
                "--scrub-all." + "".join(f"\n  {path}" for path in sorted(others))
            )

    def run(self) -> set[str]:
        """Scrub, and return the erased labels that were met."""
        if not self._scrubs:
            return set()
        gallery, erased = Gallery(self._gallery), self._erased()
        scrubber, listed = Scrubber(gallery, erased), {each.path for each in self._list.read()}
        faults, lost = self._faults, set()
        # A result in another's folder comes first, or it would count as a file that is not clean.
        for path in sorted(self._given() | (listed if self._everywhere() else set()), reverse=True):
            try:
                require_result(path, gallery)
                faults += scrubber.scrub(path, path in listed)
                if path not in listed:
                    self._list.add(path)
            except (GpuirisError, OSError, ValueError) as error:
                fault = str(error) if str(path) in str(error) else f"{path}: {error}"
                if isinstance(error, InputError) and not _exists(path):
                    fault = f"{path} is gone. If it was moved, give its new path with --scrub."
                    lost.add(path)
                elif type(error) is GalleryError:  # another gallery's result has taken its place
                    lost.add(path)
                faults.append(fault)
                self._may_pass |= _may_pass(error)
            if _exists(path) and erased.distinctive.found_in(self._list.relative(path)):
                faults.append(f"{path} has an erased name in its path. Rename it.")
        for each in self._list.read() if lost else ():
            if each.path in lost:
                self._list.forget(each)
        self._list.redact(erased.redactor)
        return scrubber.met

    def end(self, done: str) -> None:
        """`done` begins the error's message."""
        if self._may_pass:
            self._faults.append("Repeat the command. Until then, the gallery keeps their names.")
        else:
            self._state.delete(*NOTE)
        if self._faults:
            lines = "".join(f"\n  {fault}" for fault in self._faults)
            raise NotScrubbedError(f"{done}, but not everything could be cleaned:{lines}")
