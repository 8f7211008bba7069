"""Builds the native modules with ninja. They link neither libtorch nor a shared CUDA runtime.

LITE_EXT_CUDA=1 requires the CUDA module and 0 skips it; otherwise it is built where nvcc is found,
and a failure leaves the CPU module and a note for `lite-ext info`.
LITE_EXT_CUDA_ARCHS="80 90" restricts the GPU architectures.
LITE_EXT_STRICT=1 treats warnings and register spills as errors.
LITE_EXT_SANITIZE=1 builds the CPU module with ASan and UBSan.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from ninja import BIN_DIR, ninja_syntax
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CSRC = Path(__file__).resolve().parent / "csrc"
STRICT = os.environ.get("LITE_EXT_STRICT") == "1"
SANITIZE = os.environ.get("LITE_EXT_SANITIZE") == "1"
CUDA_SETTING = os.environ.get("LITE_EXT_CUDA")
MIN_CUDA_ARCH = 75
CPU_MODULE, CUDA_MODULE = "_lite_ext_cpu", "_lite_ext_cuda"
CUDA_NOTE_PATH = "lite_ext/ops/cuda_build.txt"

CXX = shlex.split(os.environ.get("CXX", "c++"))
COMMON_FLAGS = ["-std=c++17", f"-I{CSRC}"]
COMPILE = [*CXX, *COMMON_FLAGS, "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"]
COMPILE += ["-Werror"] * STRICT
BINDING_FLAGS = [
    "-O2",
    "-isystem",
    pybind11.get_include(),
    "-isystem",
    sysconfig.get_path("include"),
]
IS_MACOS = sys.platform == "darwin"
LINK = [*CXX, "-shared", *["-undefined", "dynamic_lookup"] * IS_MACOS]
CPU_FLAGS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"] * SANITIZE
KERNEL_FLAGS = ["-O1" if SANITIZE else "-O3", "-ffp-contract=fast", "-fno-math-errno"]
if platform.machine() in ("aarch64", "arm64"):
    INSTRUCTION_SETS: dict[str, list[str]] = {"neon": []}
else:
    INSTRUCTION_SETS = {
        "sse2": [],
        "avx2": ["-mavx2", "-mfma"],
        "avx512": ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma"],
    }

Objects = dict[str, tuple[str, list[str]]]  # name -> (source, compiler command)
BuildSpec = tuple[Objects, list[str]]  # (objects, linker arguments)


class BuildError(Exception):
    """Why a module wasn't built, in one line."""


def run_command(command: list[str], failure: str) -> str:
    """Return the output of `command`, or print it and raise BuildError with its first error."""
    try:
        return subprocess.check_output(
            command, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as error:
        raise BuildError(f"{failure}: {error}") from error
    except subprocess.CalledProcessError as error:
        print(error.output, file=sys.stderr)
        error_line = re.search(r"^.*(\b(error|fatal)\b *:|cannot find).*", error.output, re.M)
        cause = error_line[0] if error_line else f"exit status {error.returncode}"
        raise BuildError(f"{failure}: {cause}") from error


def find_nvcc() -> str:
    if CUDA_SETTING == "0":
        raise BuildError("LITE_EXT_CUDA was 0.")
    directories = [*os.get_exec_path(), "/usr/local/cuda/bin"]
    if "CUDA_HOME" in os.environ:
        directories.insert(0, str(Path(os.environ["CUDA_HOME"], "bin")))
    nvcc = shutil.which("nvcc", path=os.pathsep.join(directories))
    if not nvcc:
        raise BuildError("nvcc is neither under CUDA_HOME nor on PATH.")
    return nvcc


def make_cpu_spec() -> BuildSpec:
    objects = {
        name: (
            "cpu/kernels.cpp",
            [*COMPILE, *CPU_FLAGS, *KERNEL_FLAGS, *flags, f"-DLITE_ISA={name}"],
        )
        for name, flags in INSTRUCTION_SETS.items()
    }
    objects["module"] = ("cpu/module.cpp", [*COMPILE, *BINDING_FLAGS])
    objects["openmp"] = ("cpu/openmp.cpp", [*COMPILE, *CPU_FLAGS, "-O2"])
    return objects, [*CPU_FLAGS, "-ldl"]


def make_cuda_spec() -> BuildSpec:
    nvcc = find_nvcc()

    def query_nvcc(*arguments: str) -> str:
        return run_command([nvcc, *arguments], f"{nvcc} doesn't run")

    # Machine code runs on every later GPU of its major version, so the first of each is enough.
    known = sorted(int(n) for n in re.findall(r"sm_(\d+)\b", query_nvcc("--list-gpu-code")))
    base_archs = {n // 10: n for n in reversed(known) if n >= MIN_CUDA_ARCH}.values()
    archs = sorted(map(int, os.environ.get("LITE_EXT_CUDA_ARCHS", "").split() or base_archs))
    if not archs:
        raise BuildError(f"{nvcc} has no GPU architecture from sm_{MIN_CUDA_ARCH} on.")
    command = [nvcc, *COMMON_FLAGS, "-O3", "--threads=0", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    command += [f"-gencode=arch=compute_{n},code=sm_{n}" for n in archs]
    command += [f"-gencode=arch=compute_{archs[-1]},code=compute_{archs[-1]}"]
    if STRICT:
        command += ["-Werror=all-warnings", "-Xcompiler=-Wall,-Wextra,-Werror"]
        command += ["-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error"]
    # nvcc may be a wrapper script, so ask it where its libraries are. The one from pip reports
    # lib64, although they are in lib.
    directories = re.findall(r'"(-L[^"]+)"', query_nvcc("--dryrun", "-c", "any.cu"))
    directories += [
        directory.removesuffix("64") for directory in directories if directory.endswith("lib64")
    ]
    objects = {
        "launch": ("cuda/launch.cu", command),
        "module": ("cuda/module.cpp", [*COMPILE, *BINDING_FLAGS]),
    }
    return objects, [*directories, "-lcudart_static", "-ldl", "-lpthread", "-lrt"]


class NinjaBuild(build_ext):
    cuda_skip_reason = ""

    def run(self) -> None:
        super().run()
        # In an in-place build, this path points into the source tree only after `run`.
        module = Path(self.get_ext_fullpath(CUDA_MODULE))
        note = module.parent / CUDA_NOTE_PATH
        note.unlink(missing_ok=True)
        if self.cuda_skip_reason:
            module.unlink(missing_ok=True)  # A stale module may not match the Python code.
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(self.cuda_skip_reason, encoding="utf-8")

    def build_extensions(self) -> None:
        cpu = {CPU_MODULE: make_cpu_spec()}
        try:
            self.build_modules(cpu | {CUDA_MODULE: make_cuda_spec()})
        except BuildError as error:
            if CUDA_SETTING == "1":
                raise SystemExit(f"LITE_EXT_CUDA=1, but {error}") from error
            self.build_modules(cpu)  # Raises again if the error was not in the CUDA module.
            self.cuda_skip_reason = str(error)
            print(f"No CUDA kernel, because {error}")

    def build_modules(self, specs: dict[str, BuildSpec]) -> None:
        directory = Path(self.build_temp).resolve()
        directory.mkdir(parents=True, exist_ok=True)
        with (directory / "build.ninja").open("w") as file:
            ninja = ninja_syntax.Writer(file)
            ninja.rule(
                "compile", "$run -MD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc"
            )
            ninja.rule("link", f"{escape_command(LINK)} $in $libraries -o $out")
            for module, (objects, libraries) in specs.items():
                outputs = [f"{module}.{name}.o" for name in objects]
                for output, (source, command) in zip(outputs, objects.values(), strict=True):
                    run = {"run": escape_command(command)}
                    ninja.build(output, "compile", str(CSRC / source), variables=run)
                target = str(Path(self.get_ext_fullpath(module)).resolve())
                ninja.build(
                    target, "link", outputs, variables={"libraries": escape_command(libraries)}
                )
        program = shutil.which("ninja") or str(Path(BIN_DIR, "ninja"))
        print(run_command([program, "-C", str(directory)], "the build failed"))


def escape_command(command: list[str]) -> str:
    return ninja_syntax.escape(shlex.join(command))


setup(
    ext_modules=[Extension(CPU_MODULE, []), Extension(CUDA_MODULE, [], optional=True)],
    cmdclass={"build_ext": NinjaBuild},
)
