"""Count the CUDA kernel's floating-point instructions, with no GPU.

Compiles the kernel, finds the loops in its machine code, and multiplies each loop's floating-point
instructions by its trip count. Every F*, D* and MUFU opcode counts, comparisons and selections
too. The call counted has one float32 member, m = 2, a relative sigma and gradients. The two phases
that visit rows and not pairs are left out.

Needs nvcc and nvdisasm on PATH, and lite_ext built with its CUDA module, which gives the plan.
"""

import argparse
import functools
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path

import _lite_ext_cuda

from lite_ext.ops.cuda import TUNING

ROOT = Path(__file__).parents[1]
SIZES = [(1350, 150), (4096, 32), (32_768, 32)]  # The last is far past the cache's bound.
HEAD_COUNT = 2
PHASES = ("sum_distances", "sum_values", "sum_gradients")
RESIDENT_BLOCKS = 264  # on an H100. It only decides how often a block's setup runs.
FLOATING_POINT = re.compile(r"F(?!LO|ENCE)|D(?!EPBAR)|MUFU")

# These follow csrc/cuda/plan.h and tile.h.
THREADS, LANES = 256, 32
Z_CHUNK, H_CHUNK = 32, 8
COLUMNS_PER_ITERATION = 8
# Function names in the older revisions that --against may compile, and their current names.
FUNCTION_ALIASES = {
    "distances_of_z": "get_z_distances",
    "over_array": "reduce_array",
    "squared_distances": "compute_squared_distances",
    "pull_features": "accumulate_features",
}


@dataclass(frozen=True)
class SourceLine:
    """A line of source, and its enclosing function."""

    function: str
    text: str


@dataclass
class Loop:
    start: int
    end: int
    origin: list[SourceLine]  # its `for`, then the calls through which it was inlined
    opcodes: Counter[str] = field(default_factory=Counter)  # without those of inner loops
    outer: "Loop | None" = None

    def is_in(self, function: str) -> bool:
        return any(line.function == function for line in self.origin)


@functools.cache
def read_source_line(path: str, number: int) -> SourceLine:
    lines = Path(path).read_text().splitlines()[:number]
    functions = re.findall(r"LITE_DEVICE [^(;]*?(\w+)\(", "\n".join(lines))
    function = functions[-1] if functions else ""
    return SourceLine(FUNCTION_ALIASES.get(function, function), lines[-1].strip())


def compile_kernel(csrc: Path, architecture: int, directory: Path) -> tuple[str, str]:
    """The disassembly with source lines, and the compiler's report."""
    cubin = directory / "penalty.cubin"
    nvcc = ["nvcc", "-std=c++17", "-O3", f"-I{csrc}", f"-arch=sm_{architecture}", "-lineinfo"]
    nvcc += ["-Xptxas=-v", "-cubin", str(csrc / "cuda/launch.cu"), "-o", str(cubin)]
    report = subprocess.check_output(nvcc, stderr=subprocess.STDOUT, text=True)
    nvdisasm = ["nvdisasm", "--print-code", "--print-line-info-inline", str(cubin)]
    return subprocess.check_output(nvdisasm, text=True), report


def find_loops(disassembly: str, tile: int) -> list[Loop]:
    """The loops of the float32 kernel. Each ends in a backward branch that belongs to a `for`."""
    code = re.split(r"^\.text\.", disassembly, flags=re.MULTILINE)
    kernel = next(part for part in code if re.match(rf"\w+penaltyIfLi{tile}E", part))
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    loops: list[Loop] = []
    origin: list[SourceLine] = []
    for label, comments, opcode, operands in re.findall(
        r"^(\.L_\w+):|((?:\t//## File .*\n)+)|/\*\w+\*/ +(?:@\S+ )?(\w+)(.*)", kernel, re.MULTILINE
    ):
        if label:
            labels[label] = len(opcodes)
        elif comments:
            locations = re.findall(r'File "(.+?)", line (\d+)', comments)
            origin = [read_source_line(path, int(number)) for path, number in locations]
        else:
            target = re.search(r"\.L_\w+", operands) if opcode == "BRA" else None
            if target and target[0] in labels and origin[0].text.startswith("for ("):
                loops.append(Loop(labels[target[0]], len(opcodes), origin))
            opcodes.append(opcode)
    loops.sort(key=lambda loop: loop.end - loop.start)

    def find_enclosing_loop(position: int) -> Loop | None:
        return next((loop for loop in loops if loop.start <= position < loop.end), None)

    for loop in loops:
        loop.outer = find_enclosing_loop(loop.end)
    for position, opcode in enumerate(opcodes):
        if FLOATING_POINT.match(opcode) and (innermost := find_enclosing_loop(position)):
            innermost.opcodes[opcode] += 1
    return loops


def count_iterations(loop: Loop, phase: str, plan: dict[str, int], b: int, r: int) -> int:
    """How often a thread runs the loop's body, summed over the threads."""
    tile, tile_count, cached = plan["tile"], plan["tile_count"], plan["cached_offsets"]
    if phase == "sum_gradients":
        item_count, offsets = tile_count * plan["split_count"], range(tile_count)
    else:
        item_count, offsets = plan["half_item_count"], range(tile_count // 2 + 1)
    visits = tile_count * len(offsets)
    if loop.is_in("get_z_distances") and phase != "sum_distances":  # which fills the cache
        visits = tile_count * sum(min(offset, tile_count - offset) >= cached for offset in offsets)

    function, text = loop.origin[0].function, loop.origin[0].text
    if function in ("for_each_member", "reduce_array"):
        return THREADS * min(item_count, RESIDENT_BLOCKS)
    if function == phase:
        return THREADS * item_count
    if function == "for_each_tile":
        return THREADS * visits
    # A loop over chunks scales each entry that it stages, so its FMUL count gives the chunk size.
    chunk_loop = loop if text.startswith("for (Index chunk") else loop.outer
    chunk = chunk_loop.opcodes["FMUL"] * THREADS // (2 * tile)
    width = {Z_CHUNK: r, H_CHUNK: HEAD_COUNT}[chunk]
    if loop is chunk_loop:
        return THREADS * visits * ceil(width / chunk)
    # An innermost loop has one FMA per pair and feature, so its FFMA count gives the unrolling.
    if function == "compute_squared_distances":
        features_per_iteration = loop.opcodes["FFMA"] * THREADS // tile**2
        return THREADS * visits * ceil(width / features_per_iteration)
    if function == "accumulate_features":
        features_per_warp = loop.opcodes["FFMA"] * LANES // (tile * COLUMNS_PER_ITERATION)
        return (
            LANES * ceil(width / features_per_warp) * tile_count * ceil(b / COLUMNS_PER_ITERATION)
        )
    raise ValueError(f"No trip count is known for this loop in {function}: {text}")


def count_instructions(disassembly: str, b: int, r: int) -> list[int]:
    """Floating-point instructions in each phase, summed over the threads."""
    plan = _lite_ext_cuda.float32.describe_plan((1, b, r, HEAD_COUNT), TUNING)
    if plan["slice_count"] > 1:
        raise ValueError(f"The trip counts hold for one slice, and {b} x {r} has more.")
    loops = [loop for loop in find_loops(disassembly, plan["tile"]) if loop.opcodes]
    return [
        sum(
            loop.opcodes.total() * count_iterations(loop, phase, plan, b, r)
            for loop in loops
            if loop.is_in(phase)
        )
        for phase in PHASES
    ]


def print_resources(report: str) -> None:
    print("| variant | registers | shared memory, bytes | spilled, bytes |\n|---|---|---|---|")
    pattern = r"entry function '\w+penaltyI(\w)Li(\d+)E.*?(\d+) bytes spill stores"
    pattern += r".*?(\d+) registers.*?(\d+) bytes smem"
    for dtype, tile, spilled, registers, shared in re.findall(pattern, report, re.DOTALL):
        name = f"float{32 if dtype == 'f' else 64}, {tile} x {tile}"
        print(f"| {name} | {registers} | {shared} | {spilled} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", type=int, default=90, help="90 for sm_90")
    parser.add_argument(
        "--against", metavar="REVISION", help="also count this git revision, under the same plan"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        disassembly, report = compile_kernel(ROOT / "csrc", arguments.architecture, directory)
        kernels = {"checkout": disassembly}
        if arguments.against:
            archive = subprocess.check_output(
                ["git", "archive", arguments.against, "csrc"], cwd=ROOT
            )
            subprocess.run(["tar", "-x"], input=archive, cwd=directory, check=True)
            other, _ = compile_kernel(directory / "csrc", arguments.architecture, directory)
            kernels = {arguments.against: other, **kernels}

        print_resources(report)
        print("\nMillions of floating-point instructions, summed over the threads\n")
        print("| b x r | source | distances | values | gradients | total | ratio |")
        print("|---" * 7 + "|")
        for b, r in SIZES:
            counts = {
                source: count_instructions(kernel, b, r) for source, kernel in kernels.items()
            }
            baseline = sum(next(iter(counts.values())))
            for source, phases in counts.items():
                millions = " | ".join(f"{n / 1e6:,.0f}" for n in (*phases, sum(phases)))
                print(f"| {b} x {r} | {source} | {millions} | {sum(phases) / baseline:.1%} |")


if __name__ == "__main__":
    main()
