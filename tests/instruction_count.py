"""Counts the instructions that the CPU kernel runs for each multiply-add of an NF4 matmul, in NEON and in AVX2.

    python -m tests.instruction_count

Each build runs under qemu-user, one instruction at a time. The count is the difference between a matrix and one
twice as wide, so it has the unpacking, the scaling and the loops, and not the rounding of the inputs. It is no timing.
"""

import os
import subprocess
import tempfile
from pathlib import Path

from adapter_hub.model.kernels.native.building import EXTRA_FLAGS, FLAGS, FOLDER

INPUTS, OUTPUTS = 1024, 64
ROWS = (1, 2, 6, 48)
BUILDS = [
    ("avx2", "x86_64", ["x86_64-linux-gnu-gcc"]),
    ("neon", "aarch64", ["aarch64-linux-gnu-gcc"]),
    ("neon", "aarch64", ["clang", "--target=aarch64-linux-gnu"]),
]
PROGRAM = """
#include "decoder.c"

static _Alignas(64) char weights[1 << 20];
static _Alignas(64) float code[16], x[1 << 16], y[1 << 16];

int main(int count, char **arguments) {
    Matrix m = {.data = weights, .code = code, .format = Q4, .width = PANEL, .integer = 1};
    m.inputs = atoi(arguments[1]), m.outputs = atoi(arguments[2]);
    int (*volatile multiply)(const Matrix *, const float *, long, float *, int) = hub_multiply; /* not inlined */
    return !multiply(&m, x, atoi(arguments[3]), y, 1);
}
"""


def instructions_run(machine, program, *arguments):
    command = [f"qemu-{machine}", "-cpu", "max", "-d", "exec,nochain", program, *map(str, arguments)]
    one_at_a_time = {"QEMU_SINGLESTEP": "1", "QEMU_ONE_INSN_PER_TB": "1"}  # the names before and since qemu 8.1
    log = subprocess.run(command, env=os.environ | one_at_a_time, capture_output=True, check=True).stderr
    return log.count(b"Trace ")


def per_multiply_add(machine, program, rows):
    narrow, wide = (instructions_run(machine, program, INPUTS, outputs, rows) for outputs in (OUTPUTS, 2 * OUTPUTS))
    return (wide - narrow) / (rows * INPUTS * OUTPUTS)


def main():
    print(f"{'rows':<32}", *(f"{rows:>6}" for rows in ROWS))
    for instructions, machine, compiler in BUILDS:
        with tempfile.TemporaryDirectory() as scratch:
            source, program = Path(scratch, "count.c"), Path(scratch, "count")
            source.write_text(PROGRAM)
            flags = [flag for flag in FLAGS + EXTRA_FLAGS[instructions] if flag != "-shared"]
            subprocess.run([*compiler, *flags, "-w", "-static", "-I", FOLDER, source, "-o", program, "-lm"], check=True)
            counts = [per_multiply_add(machine, program, rows) for rows in ROWS]
        print(f"{instructions + ', ' + compiler[0]:<32}", *(f"{count:6.3f}" for count in counts))


if __name__ == "__main__":
    main()
