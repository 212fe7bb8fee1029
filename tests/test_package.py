"""The package as users get it: installed, imported and run."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from conftest import ROOT, need
from helpers import cli, contents

LAYERS = [
    {"core"},
    {"gallery"},
    {"formats"},
    {"signals"},
    {"backends"},
    {"methods"},
    {"search"},
    {"linkage"},
    {"evaluation"},
    {"api"},
    {"__init__"},
    {"cli"},
    {"__main__"},
]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_importing_is_light():
    loaded = run(sys.executable, "-c", "import gpuiris.cli.app, sys; print(*sys.modules)")
    assert not {"cupy", "numba", "dask", "distributed", "matplotlib", "scipy"} & set(loaded.split())


def test_imports_point_down():
    height = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    for path in (ROOT / "gpuiris").rglob("*.py"):
        layer_name = path.relative_to(ROOT / "gpuiris").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "gpuiris":
                other = f"{node.module}.__init__".split(".")[1]
                assert other == layer_name or height[other] < height[layer_name], (
                    path,
                    node.module,
                )


def test_installed_outside_the_checkout_from_a_wheel_and_from_git(here):
    need(shutil.which("git"), "git")
    shutil.copytree(ROOT, "copy", ignore=shutil.ignore_patterns(".*", "__pycache__", "demo"))
    pip = [sys.executable, "-m", "pip", "-q"]
    run(*pip, "wheel", "--no-deps", "./copy")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "copy"]):
        run("git", *command, cwd="copy")
    files = []
    for source in (next(here.glob("*.whl")), f"git+file://{here}/copy"):
        shutil.rmtree("site", ignore_errors=True)
        run(*pip, "install", "--no-deps", "--no-compile", "--target", "site", source)
        files.append(contents("site/gpuiris") | contents("site/bin"))
    assert files[0] == files[1]
    shutil.rmtree("copy")
    installed = {"env": os.environ | {"PYTHONPATH": str(here / "site")}}
    script = (
        "from gpuiris.backends.cuda.device import kernel_folder, kernel_source\n"
        "print(kernel_folder(), kernel_source('scores'))"
    )
    printed = run(sys.executable, "-c", script, **installed)
    assert printed.startswith(str(here / "site/gpuiris/_kernels")) and "score_pairs" in printed
    printed = run("site/bin/gpuiris", "demo", "demo", "--count", "2000", **installed)
    assert re.search(r"exhaustive\s+10\s+10\s+0\s", printed)


def test_doctor_and_plain_errors(here):
    assert re.fullmatch(r"cuda: .+\ncpu: works.+\nnumpy: works.+\n", cli("doctor").stdout)
    assert "is not a gallery" in cli("info", "absent", ok=False).stderr
    assert "No such file" in cli("run", "absent.toml", ok=False).stderr
    assert "NAME=VALUE" in cli("index", "absent", "--set", "height", ok=False).stderr
    assert not list(Path().iterdir())
