"""The CUDA sources through NVIDIA's compiler."""

import re
from collections import Counter

import pytest
from conftest import need
from emulator import SHARED_BYTES, kernel_names, nvidia

from gpuiris.backends.cuda.device import STANDARD, kernel_folder, kernel_source
from gpuiris.backends.cuda.routes import Product
from gpuiris.backends.sketches import MAX_STEPS


def instructions(file, options, architecture):
    """Each kernel's name, and a count of its instructions with and without their modifiers."""
    need(nvidia.available(), "the nvidia-cuda-nvrtc and nvidia-cuda-nvdisasm packages")
    source = kernel_source(file)
    text = nvidia.disassemble(source, (STANDARD, *options), architecture)
    sections = {part.split(",")[0]: part for part in re.split(r"\.section\s+\.text\.", text)[1:]}
    assert set(sections) == set(kernel_names(source, options))
    for name, code in sections.items():
        full = re.findall(r"\*/\s+(?:@!?U?P\d+ )?([A-Z][A-Za-z0-9_.]+)", code)
        used = Counter(instruction.split(".")[0] for instruction in full)
        assert used["LDL"] == used["STL"] == 0, f"{name} spills"
        yield name, used + Counter(instruction for instruction in full if "." in instruction)


# The longest sketch of each shape of the screen has the fewest registers to spare.
@pytest.mark.parametrize(
    ("kind", "steps"),
    [("screen", 4), ("screen", 6), ("screen", MAX_STEPS), ("bound", 0), ("exact", 0)],
)
def test_wgmma_is_neither_spilled_nor_serialised(kind, steps):
    kernel = Product.of("wgmma", kind, steps).kernel
    assert kernel.shared_bytes + 1024 <= SHARED_BYTES[90]
    ((_, used),) = instructions("hopper", kernel.options, 90)
    groups = 2 if "-DDEPTH=2" in kernel.options else 1
    assert used["BGMMA"] == groups * (steps or 4) and used["UBLKCP"]
    assert used["WARPGROUP.DEPBAR.LE"] == groups  # serialised, each wgmma would have its own wait


@pytest.mark.parametrize(("route", "architecture"), [("mma.sync", 86), ("__popc", 75)])
def test_the_portable_products(route, architecture):
    kernel = Product.of(route, "exact").kernel
    assert kernel.shared_bytes + 1024 <= SHARED_BYTES[architecture]
    for _, used in instructions("portable", kernel.options, architecture):
        assert used["BMMA.168256.AND.POPC"] == used["BMMA"] == 32 * (route == "mma.sync")
        assert (used["POPC"] >= 96) == (route == "__popc")
        assert bool(used["LDGSTS"]) == (architecture >= 80)


def test_the_screens_that_take_a_table_of_runs():
    ((_, used),) = instructions(
        "hopper", Product.of("wgmma", "screen", 2).with_runs().kernel.options, 90
    )
    assert used["BGMMA"] == 4 and used["WARPGROUP.DEPBAR.LE"] == 2
    kernel = Product.of("mma.sync", "screen", 2).with_runs().kernel
    assert dict(instructions("portable", kernel.options, 86))["screen"]["BMMA"] == 32


def test_the_other_kernels():
    files = {path.stem for path in kernel_folder().glob("*.cu")} - {"hopper", "portable", "roots"}
    assert all(dict(instructions(file, (), 90)) for file in files) and len(files) == 4
    assert dict(instructions("roots", ("-DTENSOR=1",), 90))["score_arranged_roots"]["BMMA"] >= 8
