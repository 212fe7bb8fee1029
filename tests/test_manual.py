"""Every example in the manual."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT
from helpers import rows_of
from PIL import Image
from typer.testing import CliRunner

import gpuiris
from gpuiris.cli.app import app

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, languages):
    return re.findall(rf"```({languages})\n(.*?)```", page.read_text(), re.DOTALL)


def strips():
    Path("strips").mkdir()
    for name, strip in enumerate(np.random.default_rng(0).integers(0, 256, (2, 64, 512), np.uint8)):
        Image.fromarray(strip).save(f"strips/{name}_texture.png")
    Path("labels.csv").write_text("id,subject,eye\n0,a,L\n1,a,R\n")


def marked_run():
    gpuiris.enroll("gallery", gpuiris.synth(count=200, duplicates=0.1))
    gpuiris.dedup("gallery", "run")
    pair = rows_of("run/duplicates.csv")[0]
    Path("marks-Ann-20270102T160120.csv").write_text(
        f"subject_a,subject_b,mark\n{pair['subject_a']},{pair['subject_b']},different\n"
    )


def registry():
    size = {"rows": 16, "columns": 128, "rotation": 4}
    gpuiris.synth("population.npz", count=200, **size)
    gpuiris.synth("applicants.npz", count=10, seed=1, **size)
    gpuiris.synth("visitor.npz", count=2, visit=1, **size)
    gpuiris.enroll("south", gpuiris.synth(count=10, seed=2, **size))
    np.savez(
        "better.npz", **dict(np.load("visitor.npz")) | {"ids": ["s0-000000-L1", "s0-000000-R1"]}
    )
    Path("marks.csv").write_text("subject_a,subject_b,mark\ns0-000001,s0-000002,same\n")
    Path("corrections.csv").write_text("id,subject\ns0-000003-L1,s0-000003a\n")


# The files that a page expects its reader to have.
GIVEN = {
    "input": strips,
    "registry": registry,
    "review": marked_run,
    "evaluation": lambda: gpuiris.synth("labelled.npz", count=400, captures=2),
}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "console|python")], ids=lambda page: page.stem
)
def test_commands_and_programs_run_in_order(page, here, short_timings, monkeypatch):
    monkeypatch.setattr("gpuiris.evaluation.planning.TRIAL_SECONDS", 0.01)
    monkeypatch.setattr("gpuiris.evaluation.planning.TRIAL_BITS", 1 << 25)
    GIVEN.get(page.stem, list)()
    for language, text in blocks(page, "console|python"):
        if language == "python":
            subprocess.run([sys.executable, "-c", text], check=True)
        for line in text.splitlines() if language == "console" else ():
            assert line.startswith("$ gpuiris ")
            result = CliRunner().invoke(app, line.partition("#")[0].split()[2:])
            assert result.exit_code == 0, (line, result.exception, result.output)


def test_the_benchmarks_take_the_options_shown():
    """They run for many minutes. The only other `sh` blocks install the package."""
    pytest.importorskip("faiss")
    assert all(
        language in ("console", "python", "sh", "text")
        for page in PAGES
        for language, _ in blocks(page, r"\w+")
    )
    lines = [
        line for page in PAGES[1:] for _, text in blocks(page, "sh") for line in text.splitlines()
    ]
    assert lines
    for line in lines:
        assert line.startswith("python -m bench.")
        module, *words = line.split()[2:]
        usage = subprocess.check_output([sys.executable, "-m", module, "--help"], text=True)
        assert all(word in usage for word in words if re.fullmatch(r"(--)?[a-z]+", word)), line


def test_links_lead_somewhere():
    for page in PAGES:
        for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), (page, file)
            if heading:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert heading in [
                    re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles
                ]
