"""Faults that the hardware does not report, sought along every path through the code."""

import re
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, TypeVar

from machine_code.listing import NO_SCOREBOARD, Instruction

State = TypeVar("State", bound=Hashable)


def find_hazards(code: list[Instruction]) -> list[str]:
    finders = (touched_products, early_arrivals, registers_beyond_budget)
    return [finding for finder in finders for finding in dict.fromkeys(finder(code))]


def _visit(
    code: list[Instruction], start: State, advance: Callable[[int, State], State]
) -> Iterator[tuple[Instruction, State]]:
    """Each instruction, with each state in which some path reaches it."""
    seen, waiting = {(0, start)}, [(0, start)]
    while waiting:
        index, state = waiting.pop()
        yield code[index], state
        after = advance(index, state)
        for successor in code[index].successors:
            if (successor, after) not in seen:
                seen.add((successor, after))
                waiting.append((successor, after))


class _Group(NamedTuple):
    """The registers of the wgmma instructions that one wait ends."""

    sums: frozenset[int] = frozenset()
    left_sides: frozenset[int] = frozenset()

    def with_product(self, product: Instruction) -> "_Group":
        if product.written is None:  # An empty one, which only commits.
            return self
        left = re.match(r"R(\d+)", product.operands[1])
        left_side = range(int(left[1]), int(left[1]) + 4) if left else ()
        return _Group(self.sums.union(_sums_of(product)), self.left_sides.union(left_side))


def _sums_of(product: Instruction) -> range:
    columns = int(product.opcode.split("x")[1])
    return (
        range(0)
        if product.written is None
        else range(product.written, product.written + columns // 2)
    )


def touched_products(code: list[Instruction]) -> Iterator[str]:
    """Until its wait, a wgmma's sums may not be touched, nor its left side written."""
    most_groups = 8  # More than any wait leaves; older ones merge, so that a loop's states end.

    # The last group is the open one.
    def advance(index: int, groups: tuple[_Group, ...]) -> tuple[_Group, ...]:
        instruction = code[index]
        if instruction.opcode.startswith("HGMMA"):
            groups = (*groups[:-1], groups[-1].with_product(instruction))
            if instruction.operands[-1].startswith("gsb"):
                groups = (*groups, _Group())
            if len(groups) > most_groups:
                groups = (_Group(*map(frozenset.union, *groups[:2])), *groups[2:])
        elif instruction.opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(instruction.operands[-1], 16) :]
        return groups

    start: tuple[_Group, ...] = (_Group(),)
    for instruction, groups in _visit(code, start, advance):
        # MMAs that add to the same sums run in order.
        named = frozenset() if instruction.opcode.startswith("HGMMA") else instruction.registers
        if any(named & x.sums or instruction.written in x.left_sides for x in groups):
            yield f"a register of an MMA in flight is touched by {instruction}"


def _is_scheduling(instruction: Instruction) -> bool:
    """Threads write the schedule, and an arrival orders its reads before theirs by itself."""
    callers = [name for name, _ in instruction.frames if not re.search("/ptx/|pipeline.cuh", name)]
    return bool(callers) and callers[0].endswith("tile_scheduler.cuh")


def early_arrivals(code: list[Instruction]) -> Iterator[str]:
    """An arrival that overtakes a read lets TMA overwrite the stage first.

    Addresses are not followed, so a pending read of any buffer but the schedule counts.
    """

    def after_waits(instruction: Instruction, reads: tuple[int, ...]) -> tuple[int, ...]:
        if instruction.opcode.startswith(("MEMBAR", "BAR.SYNC")):
            return ()
        # Shared loads return in order, so waiting for one ends those before it.
        ended = [
            at for at, read in enumerate(reads) if instruction.waits >> code[read].scoreboard & 1
        ]
        return reads[ended[-1] + 1 :] if ended else reads

    # The pending reads, oldest first. Of those on one scoreboard and of one kind, the last will do.
    def advance(index: int, reads: tuple[int, ...]) -> tuple[int, ...]:
        instruction = code[index]
        reads = after_waits(instruction, reads)
        if not instruction.opcode.startswith("LDS") or instruction.guard == "@!PT":
            return reads
        if _is_scheduling(instruction) and (not reads or instruction.scoreboard == NO_SCOREBOARD):
            return reads
        return (*(read for read in reads if kind(read) != kind(index)), index)

    def kind(read: int) -> tuple[int, bool]:
        return code[read].scoreboard, _is_scheduling(code[read])

    start: tuple[int, ...] = ()
    for instruction, reads in _visit(code, start, advance):
        if instruction.opcode.startswith("SYNCS.ARRIVE") and not _is_scheduling(instruction):
            for read in after_waits(instruction, reads):
                if not _is_scheduling(code[read]):
                    yield f"the arrival {instruction} may overtake the read {code[read]}"


def _highest_register(instruction: Instruction) -> int:
    highest = max(instruction.registers, default=0)
    if instruction.opcode.startswith("HGMMA"):
        return max([highest, *_sums_of(instruction)])
    if re.search(r"\.128|SM\..*\.4$", instruction.opcode):
        data = [int(x[1:]) for x in instruction.operands if re.fullmatch(r"R\d+", x)]
        return max([highest, *(first + 3 for first in data)])
    return highest


def registers_beyond_budget(code: list[Instruction]) -> Iterator[str]:
    """After setmaxnreg, a register past the count belongs to another warp."""
    reserved = 2  # ptxas counts as many more than the code names.

    def advance(index: int, budget: int | None) -> int | None:
        sets = code[index].opcode.startswith("USETMAXREG")
        return int(code[index].operands[-1], 16) if sets else budget

    start: int | None = None
    for instruction, budget in _visit(code, start, advance):
        if budget is not None and _highest_register(instruction) >= budget - reserved:
            yield f"a register beyond the budget of {budget} is used by {instruction}"
