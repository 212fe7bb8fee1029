"""Takes erased ids and subjects out of free text, such as file names and reviewers' notes."""

import re
from collections.abc import Iterable
from functools import cached_property

ERASED = "[erased]"
_WORD_EDGES = re.compile(r"[^\W_]+|.", re.DOTALL)
_WORDS = re.compile(r"[^\W_]+")
_JSON_ESCAPES = re.compile(r"\\(?:u[0-9a-f]{4}|[a-z])")


class Redactor:
    """A name is found only where no letter or digit adjoins it, so 12 is not found in 3126."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = {name for name in names if name}
        self._longest = max(map(len, self._names), default=0)

    def redact(self, text: str) -> str:
        pieces = _WORD_EDGES.findall(text)  # words, and single characters between them
        kept, start = [], 0
        while start < len(pieces):
            length = self._name_length(pieces, start)
            kept.append(ERASED if length else pieces[start])
            start += length or 1
        return "".join(kept)

    def redact_all(self, texts: Iterable[str]) -> list[str]:
        return [self.redact(text) for text in texts]

    @cached_property
    def _words(self) -> dict[str, list[str]]:
        return {name: _WORDS.findall(name) for name in self._names}

    def found_in(self, text: str) -> set[str]:
        """The names whose words stand in the text, whatever signs or escapes are between them."""
        if "\\" in text:
            text += "\n" + _JSON_ESCAPES.sub(" ", text)
        words = _WORDS.findall(text)
        present, spaced = set(words), f" {' '.join(words)} "
        return {
            name
            for name, own in self._words.items()
            if present.issuperset(own) and (f" {' '.join(own)} " in spaced if own else name in text)
        }

    def _name_length(self, pieces: list[str], start: int) -> int:
        """How many pieces from `start` on spell the longest name; 0 if none does."""
        length, spelled = 0, ""
        for count, piece in enumerate(pieces[start : start + self._longest], 1):
            spelled += piece
            if spelled in self._names:
                length = count
        return length
