"""The CUDA back end without a GPU: its kernel, planning and bindings, compiled for the host.

Only csrc/cuda/device.h and launch.cu are replaced. grid.h describes the scheduling. With
LITE_EXT_SANITIZE=1 the build has ASan and UBSan, and Python must run with libasan preloaded.
"""

import ctypes
import functools
import hashlib
import importlib.util
import os
import subprocess
import sysconfig
import tempfile
import threading
from pathlib import Path

import pybind11

from lite_ext.ops import cuda

EMULATOR_DIRECTORY = Path(__file__).parent
ROOT = EMULATOR_DIRECTORY.parents[1]
KERNEL_HEADERS = sorted((ROOT / "csrc/cuda").glob("*.h"))

_launch_lock = threading.Lock()


def compute_penalty(
    z,
    h,
    bandwidth,
    relative,
    gradients,
    mask=None,
    *,
    tuning=cuda.TUNING,
    seed=0,
    block_count=3,
    dropped_barrier="",
):
    """`lite_ext.ops.cuda.compute_penalty` on CPU tensors, with the `SchedulerConfig` of grid.h."""
    with _launch_lock:
        ctypes.CDLL(load_module().__file__).set_schedule(
            seed, block_count, dropped_barrier.encode()
        )
        return cuda.launch_kernel(
            load_module(), 0, z, h, bandwidth, relative, gradients, mask, tuning
        )


def get_block_barrier_count():
    """How often a block has passed a block barrier, over all launches so far."""
    get_count = ctypes.CDLL(load_module().__file__).get_block_barrier_count
    get_count.restype = ctypes.c_long
    return get_count()


@functools.cache
def load_module():
    """The emulated `_lite_ext_cuda`."""
    spec = importlib.util.spec_from_file_location(f"{__name__}._lite_ext_cuda", _build_library())
    extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    return extension


def _build_library():
    """Compile, unless the cache holds a library from the same command and sources."""
    sources = [ROOT / "csrc/cuda/module.cpp", *sorted(EMULATOR_DIRECTORY.glob("*.cpp"))]
    headers = [
        ROOT / "csrc/penalty_args.h",
        *KERNEL_HEADERS,
        *sorted(EMULATOR_DIRECTORY.rglob("*.h")),
    ]
    command = ["g++", "-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden"]
    command += ["-Wall", "-Wextra", "-fno-strict-aliasing", "-fno-math-errno"]
    command += ["-fcf-protection=none"]  # A shadow stack is incompatible with the fibers.
    if os.environ.get("LITE_EXT_SANITIZE") == "1":
        command += ["-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    command += ["-Itests/emulator", "-Icsrc"]
    command += ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
    command += [str(source.relative_to(ROOT)) for source in sources]

    digest = hashlib.sha256(" ".join(command).encode())
    for file in sources + headers:
        digest.update(file.read_bytes())
    library = ROOT / "build/emulator" / f"{digest.hexdigest()[:16]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        # The compiler needs no preloaded sanitizer, which would report its leaks.
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        with tempfile.TemporaryDirectory(dir=library.parent) as directory:
            output = Path(directory, library.name)
            subprocess.run([*command, "-o", output], cwd=ROOT, env=environment, check=True)
            output.replace(library)  # Atomic, so no other process loads a partial file.
    return library
