"""The bytes of the rollout's buffers on a TPU, which pads an array's last two axes to tiles.

jaxrl check ppo/breakout --target v5e-1 --no-compile --dump program.txt
python benchmarks/tiles.py program.txt --rollout-length 128

It reads the shapes that the rollout's loop writes row by row. This is an estimate: the compiler
may order an array's axes in another way, at the cost of a copy.
"""

import argparse
import math
import re
from pathlib import Path


def padded_bytes(shape: list[int], bits: int) -> int:
    """A tile is 128 wide and 8 words of 32 bits high."""
    width = max(bits // 8, 1)
    *others, rows, columns = shape
    height = 32 // width
    return math.prod(others) * -(-rows // height) * height * -(-columns // 128) * 128 * width


def buffers(text: str, length: int) -> list[tuple[list[int], int]]:
    """Shapes and bits, from the loop with the most buffers. Unrolled, time has two axes."""
    found = []
    for types in re.findall(r"stablehlo\.while\(.*\) : (.*)", text):
        tensors = re.findall(r"tensor<([\dx]+)x[a-z]+(\d+)>", types)
        shapes = [(list(map(int, sizes.split("x"))), int(bits)) for sizes, bits in tensors]
        found.append(
            [x for x in shapes if len(x[0]) > 1 and length in (x[0][0], x[0][0] * x[0][1])]
        )
    return max(found, key=lambda shapes: (len(shapes), sum(padded_bytes(*x) for x in shapes)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("--rollout-length", type=int, required=True)
    args = parser.parse_args()
    found = buffers(args.program.read_text(), args.rollout_length)
    for shape, bits in found:
        print(f"{shape} of {bits} bits: {padded_bytes(shape, bits):,}")
    print(f"in all: {sum(padded_bytes(*x) for x in found):,} bytes")


if __name__ == "__main__":
    main()
