"""Writes the offline pages for the people who decide on suspected duplicates.

If a run has more than one page of pairs, the first page lists the others and looks names up in
them. Every page holds all that it needs, so it can be sent to a reviewer by itself.
"""

import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib.resources import files
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from gpuiris.core.files import PARTIAL, make_folder, replacing
from gpuiris.core.templates import chunks
from gpuiris.formats.tables import ESCAPED_STARTS, Table
from gpuiris.linkage.review.cases import Cases, Page
from gpuiris.linkage.review.content import ReviewContent
from gpuiris.linkage.review.selection import Selection, subject_of
from gpuiris.linkage.review.shown_pairs import COLUMNS, FACTS, ShownPairs, to_json

FIRST_PAGE = "review.html"
PAGES_FOLDER = "review"
PAGE_RECORDS = 5_000  # inconclusive or conflicting records on a page
# Each list's columns. The first two name the record, and can be looked up.
LISTS = {
    "inconclusive": ("subject", "id", "reason"),
    "conflicts": ("subject", "id", "eye", "group"),
}
SCRIPTS = ("elements.js", "marks.js", "cases.js", "lists.js", "page.js")

_PAGE_NAME = r"(pairs|inconclusive|conflicts)-\d{4,}\.html"
_PAGE_OR_DRAFT = re.compile(rf"{_PAGE_NAME}|\.{_PAGE_NAME}\.\w+{re.escape(PARTIAL)}")

Item = TypeVar("Item")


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
    assets = {"style": _asset("page.css"), "script": "\n".join(map(_asset, SCRIPTS))}
    return environment.from_string(_asset("page.html"), assets)


def _peek(items: Iterator[Item]) -> tuple[list[Item], Iterator[Item]]:
    """The first two items, which tell whether there are several; and all the items."""
    first = list(islice(items, 2))
    return first, chain(first, items)


def _list_pages(tables: Iterable[Table], columns: Sequence[str]) -> Iterator[list[tuple[Any, ...]]]:
    rows = (
        row
        for table in tables
        for chunk in chunks(len(table), PAGE_RECORDS)
        for row in zip(*(table[name][chunk].tolist() for name in columns), strict=True)
    )
    while page := list(islice(rows, PAGE_RECORDS)):
        yield page


class _Writer:
    def __init__(self, folder: Path, content: ReviewContent, selection: Selection) -> None:
        self._folder, self._content = folder, content
        self._names = list(selection.subject_numbers)
        self._ids: dict[str, list[str]] = defaultdict(list)
        for table in content.records():
            for subject, record_id in zip(table.subject.tolist(), table.id.tolist(), strict=True):
                self._ids[subject].append(record_id)
        self.directory: list[dict[str, Any]] = []

    def write(self, file: str, title: str, data: dict[str, Any], **shown: Any) -> None:
        """`data` is for the page's script, and `shown` for its template."""
        content = self._content
        common = {"token": content.token, "file": file, "escapedStarts": ESCAPED_STARTS}
        texts = {"data": to_json(common | data), "pairs": shown.pop("pairs", "[]")}
        page = _template().render(
            {"counts": None, "previous": None, "next": None} | shown,
            content=content,
            summary=content.summary,
            title=title,
            data=data,
            # Inside a script element, only "<" can end the text or begin a comment.
            json={name: text.replace("<", "\\u003c") for name, text in texts.items()},
        )
        make_folder((self._folder / file).parent)
        with replacing(self._folder / file) as draft:
            # A path may hold bytes that are not text.
            draft.write_text(page, encoding="utf-8", errors="replace")

    def pairs_data(self, page: Page, pairs: ShownPairs) -> tuple[dict[str, Any], str, int]:
        """The page's data, its pairs as JSON, and how many of those are undecided."""
        facts = np.concatenate([np.empty(0, FACTS), *page.facts])
        numbers = np.unique(subject_of(np.concatenate([facts["a"], facts["b"]])))
        names = [self._names[number] for number in numbers.tolist()]
        data = {
            "cases": page.cases,
            "columns": COLUMNS,
            "pictureRows": pairs.picture_rows,
            "records": [(name, self._ids.get(name, [])) for name in names],
        }
        return data, pairs.json(facts), int(np.count_nonzero(~facts["decided"]))

    def add_pages_of_pairs(self, pages: Iterator[Page], pairs: ShownPairs) -> None:
        page, number = next(pages, None), 1
        while page is not None:
            following = next(pages, None)
            data, pairs_json, undecided = self.pairs_data(page, pairs)
            self._add_page(
                "pairs",
                number,
                data,
                chain.from_iterable([name, *ids] for name, ids in data["records"]),
                {
                    "clusters": sum(case["cluster"] > 0 for case in page.cases),
                    "pairs": page.pair_count,
                    "undecided": undecided,
                },
                pairs=pairs_json,
                previous=_page_name("pairs", number - 1) if number > 1 else None,
                next=_page_name("pairs", number + 1) if following else None,
            )
            page, number = following, number + 1

    def add_list(self, kind: str, tables: Iterable[Table]) -> tuple[list[tuple[Any, ...]], int]:
        """The rows for the first page, or none if they need pages of their own; and their count."""
        first, pages = _peek(_list_pages(tables, LISTS[kind]))
        if len(first) < 2:
            rows = first[0] if first else []
            return rows, len(rows)
        count = 0
        for number, rows in enumerate(pages, 1):
            names = chain.from_iterable(row[:2] for row in rows)
            self._add_page(kind, number, {kind: rows}, names, {"records": len(rows)})
            count += len(rows)
        return [], count

    def _add_page(
        self,
        kind: str,
        number: int,
        data: dict[str, Any],
        names: Iterable[str],
        counts: dict[str, int],
        **shown: Any,
    ) -> None:
        """Write a further page, and enter it in the directory with the `names` that it holds."""
        file = f"{PAGES_FOLDER}/{_page_name(kind, number)}"
        title = f"{kind.capitalize()}, page {number}"
        self.write(file, title, data, **shown)
        entry = {"file": file, "title": title, "names": "\n".join(dict.fromkeys(names))}
        self.directory.append(entry | counts)


def _page_name(kind: str, number: int) -> str:
    return f"{kind}-{number:04}.html"


def write_review(folder: Path, content: ReviewContent) -> None:
    """Write `folder/review.html`, and for a large run further pages in `folder/review`."""
    selection = Selection(piece.table for piece in content.pairs())
    writer = _Writer(folder, content, selection)
    data: dict[str, Any] = {}
    pairs_json = "[]"
    # The file has no name, so a killed process leaves nothing of it.
    with tempfile.TemporaryFile(dir=folder) as file:
        pairs = ShownPairs(content.pairs(), selection, file)
        cases = Cases(pairs.facts, selection)
        valid_bits = pairs.facts["valid_bits"][pairs.facts["matched"]]
        first, pages = _peek(cases.pages(valid_bits.sum() / max(1, len(valid_bits))))
        if len(first) == 1:
            data, pairs_json, _ = writer.pairs_data(first[0], pairs)
        else:
            writer.add_pages_of_pairs(pages, pairs)
    counts = cases.counts()
    for kind, tables in (("inconclusive", content.inconclusive), ("conflicts", content.conflicts)):
        data[kind], counts[kind] = writer.add_list(kind, tables())
    data["directory"] = writer.directory
    title = "Applicants to review" if content.command == "admit" else "Suspected duplicates"
    writer.write(FIRST_PAGE, title, data, pairs=pairs_json, counts=counts)

    written = {folder / FIRST_PAGE, *(folder / entry["file"] for entry in writer.directory)}
    for path in set(review_files(folder)) - written:
        path.unlink()
