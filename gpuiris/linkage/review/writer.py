"""Writes the offline pages for the people who decide on suspected duplicates.

The pairs, and each list of records or applicants, stand on the first page if they fit one page.
Otherwise they get pages of their own, which the first page lists and looks names up in. Every
page holds all that it needs, so it can be sent to a reviewer by itself.
"""

import hashlib
import json
import re
import shlex
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.files import PARTIAL, make_folder, replacing
from gpuiris.core.templates import chunks
from gpuiris.formats.tables import ESCAPED_STARTS, Table
from gpuiris.linkage.review.content import ReviewContent
from gpuiris.linkage.review.sections import Sections
from gpuiris.linkage.review.selection import PairSelection, subject_of, subjects_in
from gpuiris.linkage.review.shown_pairs import COLUMNS, ShownPairs

FIRST_PAGE = "review.html"
PAGES_FOLDER = "review"
PAGE_ROWS = 5_000  # of a list
TITLES = {
    "dedup": "Suspected duplicates",
    "admit": "Applicants to review",
    "cases": "Open applications",
}
# Each list's columns. The first two can be looked up.
LISTS = {
    "held": ("subject", "candidate", "application", "decision", "reason", "advice", "applied"),
    "inconclusive": ("subject", "id", "reason"),
    "conflicts": ("subject", "id", "eye", "group"),
}
SCRIPTS = ("elements.js", "marks.js", "pairs.js", "sections.js", "lists.js", "page.js")

_PAGE_NAME = rf"(pairs|{'|'.join(LISTS)})-\d{{4,}}\.html"
_PAGE_OR_DRAFT = re.compile(rf"{_PAGE_NAME}|\.{_PAGE_NAME}\.\w+{re.escape(PARTIAL)}")


def review_files(folder: Path) -> list[Path]:
    """The pages in a run's folder, with any drafts of them that a killed process left."""
    first = [*folder.glob(FIRST_PAGE), *folder.glob(f".{FIRST_PAGE}.*{PARTIAL}")]
    further = folder.glob(f"{PAGES_FOLDER}/*")
    return first + sorted(path for path in further if _PAGE_OR_DRAFT.fullmatch(path.name))


def _asset(name: str) -> str:
    return files(__package__).joinpath("assets", name).read_text("utf-8")


@cache
def _template() -> Any:
    import jinja2

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["shell_word"] = shlex.quote
    assets = {"style": _asset("page.css"), "script": "\n".join(map(_asset, SCRIPTS))}
    return environment.from_string(_asset("page.html"), assets)


@dataclass(frozen=True)
class _ReviewPage:
    """`data` is for the page's script. `names` and `counts` are for the first page's directory."""

    data: dict[str, Any]
    names: Iterable[str]
    counts: dict[str, int]


def _pages_of_pairs(
    sections: Sections, pairs: ShownPairs, selection: PairSelection, records: Iterable[Table]
) -> Iterator[_ReviewPage]:
    subjects, ids = list(selection.subject_numbers), defaultdict(list)
    for table in records:
        for subject, record_id in zip(subjects_in(table), table.id.tolist(), strict=True):
            ids[subject].append(record_id)
    for described, facts in sections.pages():
        numbers = np.unique(subject_of(np.concatenate([facts["a"], facts["b"]])))
        shown = [subjects[number] for number in numbers.tolist()]
        undecided = int(np.count_nonzero(~facts["decided"]))
        data = {
            "sections": described,
            "columns": COLUMNS,
            "pairs": pairs.rows(facts),
            "undecided": undecided,
            "pictureRows": pairs.picture_rows,
            "records": [(subject, ids[subject]) for subject in shown],
        }
        names = [name for subject in shown for name in (subject[0], *ids[subject])]
        clusters = sum(section["cluster"] > 0 for section in described)
        counts = {"pairs": len(facts), "clusters": clusters, "undecided": undecided}
        yield _ReviewPage(data, names, counts)


def _pages_of_list(kind: str, tables: Iterable[Table]) -> Iterator[_ReviewPage]:
    every_row = (
        row
        for table in tables
        for chunk in chunks(len(table), PAGE_ROWS)
        for row in zip(*(table[name][chunk].tolist() for name in LISTS[kind]), strict=True)
    )
    while rows := list(islice(every_row, PAGE_ROWS)):
        names = [name for row in rows for name in row[:2]]
        yield _ReviewPage({kind: rows}, names, {kind: len(rows)})


def _page_name(kind: str, number: int) -> str:
    return f"{kind}-{number:04}.html"


class _PageWriter:
    """Gathers the first page's data and counts, while it writes the further pages."""

    def __init__(self, folder: Path, content: ReviewContent) -> None:
        self._folder, self._content = folder, content
        self.first_data: dict[str, Any] = {"directory": []}
        self.counts: Counter[str] = Counter()

    def write(self, file: str, title: str, data: dict[str, Any], **shown: Any) -> str:
        """`shown` is for the template. Returns the page's edition, which is a digest of `data`."""
        content = self._content
        dry_run = bool(content.summary.get("dry_run"))
        data = data | {"token": content.token, "dryRun": dry_run, "escapedStarts": ESCAPED_STARTS}
        text = json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        edition = hashlib.sha256(text.encode()).hexdigest()[:16]
        page = _template().render(
            {"counts": None, "previous": None, "next": None} | shown,
            content=content,
            summary=content.summary,
            title=title,
            data=data,
            edition=edition,
            # Inside a script element, only "<" can end the text or begin a comment.
            json=text.replace("<", "\\u003c"),
        )
        make_folder((self._folder / file).parent)
        with replacing(self._folder / file) as draft:
            # A path may hold bytes that are not text.
            draft.write_text(page, encoding="utf-8", errors="replace")
        return edition

    def add(self, kind: str, pages: Iterator[_ReviewPage]) -> None:
        for number, (page, following) in enumerate(pairwise(chain(pages, [None])), 1):
            assert page is not None
            self.counts.update(page.counts)
            if number == 1 and not following:
                self.first_data |= page.data
                return
            file = f"{PAGES_FOLDER}/{_page_name(kind, number)}"
            title = f"{kind.capitalize()}, page {number}"
            edition = self.write(
                file,
                title,
                page.data,
                previous=_page_name(kind, number - 1) if number > 1 else None,
                next=_page_name(kind, number + 1) if following else None,
            )
            names = "\n".join(dict.fromkeys(filter(None, page.names)))
            entry = {"kind": kind, "file": file, "title": title, "edition": edition, "names": names}
            self.first_data["directory"].append(entry | page.counts)


def write_review(folder: Path, content: ReviewContent) -> None:
    """Write `folder/review.html`, and for a large run further pages in `folder/review`."""
    writer = _PageWriter(folder, content)
    writer.add("held", _pages_of_list("held", content.held()))
    selection = PairSelection(piece.table for piece in content.pairs())
    # The file has no name, so a killed process leaves nothing of it.
    with tempfile.TemporaryFile(dir=folder) as file:
        pairs = ShownPairs(content.pairs(), selection, file)
        sections = Sections(pairs.facts, selection)
        writer.add("pairs", _pages_of_pairs(sections, pairs, selection, content.records()))
    writer.add("inconclusive", _pages_of_list("inconclusive", content.inconclusive()))
    writer.add("conflicts", _pages_of_list("conflicts", content.conflicts()))
    writer.counts.update(sections.counts())
    writer.write(FIRST_PAGE, TITLES[content.command], writer.first_data, counts=writer.counts)

    further = (folder / entry["file"] for entry in writer.first_data["directory"])
    for path in set(review_files(folder)) - {folder / FIRST_PAGE, *further}:
        path.unlink()
