"""NF4's 16 levels looked up in registers, by PTX's byte permutation.

Written as a load, Triton sends every weight through shared memory several times. Its interpreter has
no PTX, so it takes the load, and a test runs this text on its own.
"""

from functools import cache

import bitsandbytes as bnb
import torch


@cache
def lookup_ptx(dtype: torch.dtype) -> str:
    """From four bytes of codes in $4: the 16-bit levels of their high halves in $0 and $1, low in $2 and $3."""
    levels = bnb.functional.get_4bit_type("nf4", device="cpu").to(dtype)
    # The levels' low bytes, then their high bytes, as four words each.
    tables = levels.view(torch.uint8).view(16, 2).T.contiguous().view(torch.uint32).tolist()
    lines = [
        ".reg .b32 index, half, first, second, low, high",
        # prmt picks among 8 bytes, so pick from both halves of a table, and then between them.
        "and.b32 index, $4, 0x77777777",
        "and.b32 half, $4, 0x88888888",
        "shr.b32 half, half, 1",
        "or.b32 half, half, 0x32103210",
    ]
    for pair in (0, 1):  # of bytes
        if pair:
            lines += ["shr.b32 index, index, 16", "shr.b32 half, half, 16"]
        for register, words in zip(("low", "high"), tables, strict=True):
            lines += [
                f"prmt.b32 first, {words[0]:#x}, {words[1]:#x}, index",
                f"prmt.b32 second, {words[2]:#x}, {words[3]:#x}, index",
                f"prmt.b32 {register}, first, second, half",
            ]
        lines += [f"prmt.b32 ${pair}, low, high, 0x7351", f"prmt.b32 ${pair + 2}, low, high, 0x6240"]
    return "{\n" + "".join(f"{line};\n" for line in lines) + "}"
