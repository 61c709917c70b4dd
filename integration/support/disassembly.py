"""Compares an evaluator copy in a running process with the original, by disassembling both."""

import os
import re
import struct
import tempfile
from typing import NamedTuple

from .install import run_tool

#: How many bytes are disassembled at a time.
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
    """The machine code of a process, read and written through /proc/PID/mem."""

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
            listing = run_tool([*command, f"--adjust-vma={start}", file.name])
        lines = re.findall(r"^ *([0-9a-f]+):\t([^\t]*)\t(.*)", listing, re.M)
        return {int(at, 16): Instruction(len(raw.split()), it.strip()) for at, raw, it in lines}

    def __getitem__(self, address: int) -> Instruction:
        if address not in self._known:
            # The last instruction of a window may be cut off.
            self._known.update(list(self.decode(address).items())[:-16])
        return self._known[address]


def compare(code: Code, original: int, start: int, size: int) -> tuple[int, int]:
    """Follow every path through the copy at `start` and through `original` side by side. Each pair
    of instructions must be equal, except for the addresses of jump targets and of jump tables.

    Returns the number of bytes compared, and of jumps that leave the copy.
    """
    copied = code.decode(start, size)
    inside = range(start, start + size)
    pairs, pending, leaving = {}, [(original, start)], 0

    def follow_jump(old_at: int, new_at: int) -> None:
        nonlocal leaving
        if new_at in inside:
            pending.append((old_at, new_at))
        else:
            assert new_at == old_at
            leaving += 1

    def follow_table(old_at: int, new_at: int, bound: int) -> None:
        if struct.unpack("2Q", code.read(new_at, 16))[1] in inside:
            tables = [struct.unpack("256Q", code.read(at, 2048)) for at in (old_at, new_at)]
        else:
            tables = [
                [at + it for it in struct.unpack(f"{bound}i", code.read(at, 4 * bound))]
                for at in (old_at, new_at)
            ]
        for pair in zip(*tables):
            follow_jump(*pair)

    while pending:
        old_at, new_at = pending.pop()
        # The number of cases, from the comparison that guards a switch.
        bound = 2
        # The copy has an int3 after a final instruction that does not return.
        while new_at not in pairs and copied[new_at].text != "int3":
            pairs[new_at] = old_at
            old, new = code[old_at], copied[new_at]
            assert old.length == new.length, (old, new)
            if match := re.fullmatch(r"cmp\w* +\$(0x[0-9a-f]{1,2}),.*", old.text):
                bound = int(match[1], 16) + 1
            (old_form, old_numbers), (new_form, new_numbers) = split(old.text), split(new.text)
            assert old_form == new_form, (old, new)
            for first, second in zip(old_numbers, new_numbers):
                if BRANCH.fullmatch(old.text) and "call" not in old.text:
                    follow_jump(first, second)
                elif first != second:
                    assert second in inside and "call" not in old.text, (old, new)
                    is_label = 0 < abs(first - old_at) < size and first - old_at == second - new_at
                    follow_jump(first, second) if is_label else follow_table(first, second, bound)
            if NO_FALL_THROUGH.match(old.text):
                break
            old_at, new_at = old_at + old.length, new_at + new.length
        assert pairs.get(new_at, old_at) == old_at, (
            "two original instructions map to one in the copy"
        )
    return sum(copied[new_at].length for new_at in pairs), leaving


def split(text: str) -> tuple[str, list[int]]:
    """Split an instruction into its text and its numbers, making relative addresses absolute."""
    text = RELATIVE.sub(r"\1\3(%rip)\2", text)
    return NUMBER.sub("N", text), [int(it, 16) for it in NUMBER.findall(text)]
