"""NVIDIA's compiler and disassembler, from their wheels. Neither needs a driver."""

import ctypes
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path


def find(pattern):
    package = find_spec("nvidia")
    folders = package.submodule_search_locations if package else []
    return next((path for folder in folders for path in Path(folder).glob(pattern)), None)


def available():
    return bool(find("*/lib/libnvrtc.so.13") and find("*/bin/nvdisasm"))


def disassemble(source, options, architecture):
    """Compile as CuPy does, and return the machine code as text. Any remark of the compiler
    fails, such as ptxas's C7512 on serialised wgmma."""
    ctypes.CDLL(find("*/lib/libnvrtc-builtins.so.13*"))
    nvrtc = ctypes.CDLL(find("*/lib/libnvrtc.so.13"))
    program = ctypes.c_void_p()
    assert not nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None)

    def fetch(what):
        size = ctypes.c_size_t()
        nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        nvrtc[f"nvrtcGet{what}"](program, content)
        return content.raw

    flags = [flag.encode() for flag in (*options, "-ftz=true", f"-arch=sm_{architecture}")]
    failed = nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags))
    log = fetch("ProgramLog").rstrip(b"\0").decode()
    assert not failed and not log, log
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(fetch("CUBIN"))
        cubin.flush()
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
        return subprocess.check_output([find("*/bin/nvdisasm"), "-c", cubin.name], text=True)
