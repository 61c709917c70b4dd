"""Comparing a live process's copy of the evaluator with the original, as objdump decodes them."""

import os
import re
import struct
import tempfile
from typing import NamedTuple

from .install import check

WINDOW = 96 << 10
#: An operand relative to rip, with the address that objdump has worked out for it.
RELATIVE = re.compile(r"(.*?)-?0x[0-9a-f]+\(%rip\)(.*?) +# (0x[0-9a-f]+)")
BRANCH = re.compile(r"((?:bnd )?(?:j\w+|call)) +(0x[0-9a-f]+)")
NUMBER = re.compile(r"0x[0-9a-f]+")
NO_FALL_THROUGH = re.compile(r"(notrack |bnd |repz )?(jmp|ret|ud2)\b")


class Instruction(NamedTuple):
    length: int
    text: str


class Code:
    """The instructions of a process."""

    def __init__(self, pid: int) -> None:
        self._path, self._known = f"/proc/{pid}/mem", {}

    def read(self, address: int, length: int) -> bytes:
        with open(self._path, "rb") as memory:
            return os.pread(memory.fileno(), length, address)

    def write(self, address: int, data: bytes) -> None:
        with open(self._path, "r+b") as memory:
            os.pwrite(memory.fileno(), data, address)

    def decode(self, start: int, length: int = WINDOW) -> dict[int, Instruction]:
        with tempfile.NamedTemporaryFile() as file:
            file.write(self.read(start, length))
            file.flush()
            command = ["objdump", "-D", "-z", "-w", "-b", "binary", "-m", "i386:x86-64"]
            listing = check([*command, f"--adjust-vma={start}", file.name])
        lines = re.findall(r"^ *([0-9a-f]+):\t([^\t]*)\t(.*)", listing, re.M)
        return {int(at, 16): Instruction(len(raw.split()), it.strip()) for at, raw, it in lines}

    def __getitem__(self, address: int) -> Instruction:
        if address not in self._known:
            # The last instruction of a window may be cut off.
            self._known.update(list(self.decode(address).items())[:-16])
        return self._known[address]


def compare(code: Code, original: int, start: int, size: int) -> tuple[int, int]:
    """Follow every path through the copy at `start` and through `original` side by side. Each pair
    of instructions must be the same, but for addresses of other pairs and of tables of such.

    Returns the number of bytes compared, and of jumps that leave the copy.
    """
    copied = code.decode(start, size)
    inside = range(start, start + size)
    pairs, waiting, leaving = {}, [(original, start)], 0

    def lead(there: int, here: int) -> None:
        nonlocal leaving
        if here in inside:
            waiting.append((there, here))
        else:
            assert here == there
            leaving += 1

    def table(there: int, here: int, bound: int) -> None:
        if struct.unpack("2Q", code.read(here, 16))[1] in inside:
            tables = [struct.unpack("256Q", code.read(at, 2048)) for at in (there, here)]
        else:
            tables = [
                [at + it for it in struct.unpack(f"{bound}i", code.read(at, 4 * bound))]
                for at in (there, here)
            ]
        for pair in zip(*tables):
            lead(*pair)

    while waiting:
        there, here = waiting.pop()
        # The number of cases, from the comparison that guards a switch.
        bound = 2
        # A trap stands after a last instruction that does not return.
        while here not in pairs and copied[here].text != "int3":
            pairs[here] = there
            old, new = code[there], copied[here]
            assert old.length == new.length, (old, new)
            if match := re.fullmatch(r"cmp\w* +\$(0x[0-9a-f]{1,2}),.*", old.text):
                bound = int(match[1], 16) + 1
            (old_form, old_numbers), (new_form, new_numbers) = split(old.text), split(new.text)
            assert old_form == new_form, (old, new)
            for first, second in zip(old_numbers, new_numbers):
                if BRANCH.fullmatch(old.text) and "call" not in old.text:
                    lead(first, second)
                elif first != second:
                    assert second in inside and "call" not in old.text, (old, new)
                    is_label = 0 < abs(first - there) < size and first - there == second - here
                    lead(first, second) if is_label else table(first, second, bound)
            if NO_FALL_THROUGH.match(old.text):
                break
            there, here = there + old.length, here + new.length
        assert pairs.get(here, there) == there, "two places of the original have become one"
    return sum(copied[here].length for here in pairs), leaving


def split(text: str) -> tuple[str, list[int]]:
    """An instruction without its numbers, and those, with relative addresses made absolute."""
    text = RELATIVE.sub(r"\1\3(%rip)\2", text)
    return NUMBER.sub("N", text), [int(it, 16) for it in NUMBER.findall(text)]
