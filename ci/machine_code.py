#!/usr/bin/env python3
"""Prints what the CUDA matmuls cost in sm_90 machine code, and exits with 1 if one misses its limits.

It needs no GPU. NVRTC must be on the LD_LIBRARY_PATH, and cuobjdump and nvdisasm on the PATH.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# For one token: the weights that a thread takes in one turn of its loop, which are a span of each of four rows, and the
# most instructions for a weight and the most registers.
LIMITS = {
    "Q4_0": (128, 4, 64),
    "affine4_f16": (128, 4, 64),
    "affine4_bf16": (128, 4, 64),
    "Q4_K": (128, 6, 64),
    "Q6_K": (128, 6, 128),
    "Q8_0": (128, 6, 128),
    "f16": (32, 4, 64),
    "bf16": (32, 4, 64),
}
MIN_WARPS = 2000


@dataclass
class Kernel:
    registers: int
    # The bytes of a thread's stack, which hold what is spilled.
    local: int
    # The names of the instructions in the loop that has the most multiplications.
    loop: list[str]

    def count(self, name: str) -> int:
        return sum(each.startswith(name) for each in self.loop)


def output(*command: str | Path) -> str:
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def read(cubin: Path) -> Kernel:
    resources = output("cuobjdump", "--dump-resource-usage", cubin)
    usage = {name: int(value) for name, value in re.findall(r"([A-Z]+):(\d+)", resources)}
    names: list[str] = []
    labels: dict[str, int] = {}
    loops: list[list[str]] = []
    for line in output("cuobjdump", "--dump-sass", cubin).splitlines():
        if found := re.match(r"\s*/\*0*([0-9a-f]+)\*/\s+(?:@\S+ )?([\w.]+)(?:[^;]*0x([0-9a-f]+))?[^;]*;", line):
            address, name, target = found.groups()
            labels[address] = len(names)
            names.append(name)
            # A branch to an earlier address ends a loop.
            if name.startswith("BRA") and target in labels:
                loops.append(names[labels[target] :])
    main = max(loops, key=lambda loop: [sum(name.startswith(kind) for name in loop) for kind in ("HMMA", "FFMA")])
    return Kernel(usage["REG"], usage["STACK"] + usage["LOCAL"], main)


def one_token(kind: str, kernel: Kernel, warps: int) -> tuple[str, bool]:
    weights, most_instructions, most_registers = LIMITS[kind]
    # Each weight takes one multiply-add, and each scale or bias one more. So a stale count of weights shows.
    is_whole_loop = weights <= kernel.count("FFMA") < 1.5 * weights
    each = len(kernel.loop) / weights
    is_small = each <= most_instructions and kernel.registers <= most_registers and kernel.local == 0
    loads = f"{kernel.count('LDG.E.128')} of {kernel.count('LDG')} loads take 16 bytes"
    return f"{each:.2f} instructions a weight, {loads}", is_whole_loop and is_small and warps >= MIN_WARPS


def prefill(kernel: Kernel) -> tuple[str, bool]:
    products = kernel.count("HMMA")
    return f"{products} HMMA in a loop of {len(kernel.loop)}", products > 0


def main() -> None:
    if not shutil.which("cuobjdump") or not shutil.which("nvdisasm"):
        sys.exit("put cuobjdump and nvdisasm on the PATH; the CUDA toolkit has both, and so does PyPI's triton")
    print("Weights       Tokens  Inputs  Registers  Local  Warps  Main loop")
    misses = 0
    with tempfile.TemporaryDirectory() as folder:
        for line in output("cargo", "run", "--quiet", "--example", "cubins", folder).splitlines():
            name, warps = line.split()
            kind, tokens, inputs = Path(name).stem.split("-")
            kernel = read(Path(folder, name))
            text, is_met = one_token(kind, kernel, int(warps)) if tokens == "1" else prefill(kernel)
            misses += not is_met
            sizes = f"{kernel.registers:9}  {kernel.local:5}  {warps:>5}"
            print(f"{kind:12}  {tokens:>6}  {inputs:6}  {sizes}  {text}{'' if is_met else '  MISSED'}")
    sys.exit(misses > 0)


if __name__ == "__main__":
    main()
