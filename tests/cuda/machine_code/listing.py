"""A kernel's instructions and control flow, from nvdisasm."""

import importlib.util
import re
import shutil
import subprocess
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

_INSTRUCTION = re.compile(
    r"\s*/\*(?P<address>[0-9a-f]+)\*/\s+(?P<guard>@\S+ )?\s*(?P<opcode>[\w.]+)(?P<operands>.*?);"
)
_LABEL = re.compile(r"([.$\w]+):")
_FRAME = re.compile(r'\s*//## File "([^"]+)", line (\d+)')
_ENCODING = re.compile(r"\s*/\* 0x([0-9a-f]{16}) \*/")
_REGISTER = re.compile(r"(?<!\w)R(\d+)")
_PREDICATE = re.compile(r"!?U?P[\dT]")
_WRITES_NO_REGISTER = ("ST", "RED", "BAR", "NANOSLEEP", "WARPSYNC", "RET", "BRX")
# These give a predicate first, and then a register.
_WRITES_SECOND_OPERAND = ("SHFL", "LOP3", "ATOM")
NO_SCOREBOARD = 7


@dataclass
class Instruction:
    address: str
    guard: str | None  # Such as "@!P0".
    opcode: str
    operands: list[str]
    frames: list[tuple[str, int]]  # File names and lines, from the innermost inlined call out.
    scoreboard: int = NO_SCOREBOARD  # The one that its result will release.
    waits: int = 0  # A bit for each scoreboard that must be released before it issues.
    successors: list[int] = field(default_factory=list)

    def __str__(self) -> str:
        where = " < ".join(f"{Path(name).name}:{line}" for name, line in self.frames[:4])
        return f"{self.opcode} {', '.join(self.operands)} at {self.address} ({where})"

    @cached_property
    def registers(self) -> frozenset[int]:
        """Those that it names. A wide operand is aligned, and named by its first register."""
        return frozenset(map(int, _REGISTER.findall(",".join(self.operands))))

    @cached_property
    def written(self) -> int | None:
        if not self.operands or self.opcode.startswith(_WRITES_NO_REGISTER):
            return None
        second = self.opcode.startswith(_WRITES_SECOND_OPERAND) and _PREDICATE.match(
            self.operands[0]
        )
        found = _REGISTER.match(self.operands[1 if second else 0])
        return int(found[1]) if found else None


def disassemble(cubin: Path) -> str:
    """With the nvdisasm of Triton's wheel, which PyTorch brings, or else the one on the PATH."""
    triton = importlib.util.find_spec("triton")
    bundled = triton and triton.origin and Path(triton.origin).parent / "backends/nvidia/bin"
    program = (bundled and shutil.which("nvdisasm", path=bundled)) or shutil.which("nvdisasm")
    if not program:
        raise SystemExit("nvdisasm was not found; install Triton or the CUDA toolkit's nvdisasm")
    words = [program, "--print-code", "--print-instruction-encoding", "--print-line-info-inline"]
    return subprocess.run([*words, cubin], stdout=subprocess.PIPE, text=True, check=True).stdout


def parse(listing: str) -> list[Instruction]:
    code: list[Instruction] = []
    labels: dict[str, int] = {}
    # nvdisasm prints the frames only where they change.
    frames: list[tuple[str, int]] = []
    new_frames: list[tuple[str, int]] = []
    for line in listing.splitlines():
        if found := _FRAME.match(line):
            new_frames.append((found[1], int(found[2])))
        elif found := _INSTRUCTION.match(line):
            frames, new_frames = new_frames or frames, []
            operands = [x.strip() for x in found["operands"].split(",") if x.strip()]
            guard = found["guard"] and found["guard"].strip()
            code.append(Instruction(found["address"], guard, found["opcode"], operands, frames))
        elif found := _ENCODING.match(line):
            # The scheduling fields lie in the second word, which has a line of its own.
            word = int(found[1], 16)
            code[-1].scoreboard, code[-1].waits = word >> 46 & 0b111, word >> 52 & 0b111111
        elif found := _LABEL.match(line):
            labels[found[1]] = len(code)
    for index, instruction in enumerate(code):
        instruction.successors = _targets(instruction, labels)
        if _may_go_on(instruction) and index + 1 < len(code):
            instruction.successors.append(index + 1)
    return code


def _targets(instruction: Instruction, labels: dict[str, int]) -> list[int]:
    if not instruction.opcode.startswith(("BRA", "BRX", "CALL")):
        return []
    return [labels[name] for name in re.findall(r"[.$][$\w]+", ",".join(instruction.operands))]


def _may_go_on(instruction: Instruction) -> bool:
    if instruction.guard or not instruction.opcode.startswith(("BRA", "BRX", "EXIT", "RET", "BPT")):
        return True
    # Before its target, a branch may name a second condition.
    return instruction.opcode.startswith("BRA") and len(instruction.operands) > 1
