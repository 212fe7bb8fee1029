"""Writes the offline pages for the people who decide on suspected duplicates."""

import html
import re
from pathlib import Path

from gpuiris.core.files import PARTIAL, replacing
from gpuiris.linkage.review.content import ReviewContent

FIRST_PAGE = "review.html"
PAGES_FOLDER = "review"
_PAGE_NAME = r"(pairs|inconclusive|conflicts)-\d{4,}\.html"
_PAGE_OR_DRAFT = re.compile(rf"{_PAGE_NAME}|\.{_PAGE_NAME}\.\w+{re.escape(PARTIAL)}")


def review_files(folder: Path) -> list[Path]:
    """The pages in a run's folder, with any drafts of them that a killed process left."""
    first = [*folder.glob(FIRST_PAGE), *folder.glob(f".{FIRST_PAGE}.*{PARTIAL}")]
    further = folder.glob(f"{PAGES_FOLDER}/*")
    return first + sorted(path for path in further if _PAGE_OR_DRAFT.fullmatch(path.name))


def write_review(folder: Path, content: ReviewContent) -> None:
    """Write `folder/review.html`."""
    with replacing(folder / FIRST_PAGE) as draft, draft.open("w", encoding="utf-8") as page:
        page.write('<!doctype html><meta charset="utf-8"><title>gpuiris review</title>\n')
        for piece in content.pairs():
            for row in piece.table:
                page.write(f"<p>{html.escape(row['subject_a'])}, {html.escape(row['subject_b'])}\n")
