"""The instructions that a consumer warp issues for one full tile. Stalls are not seen."""

from collections import deque

from machine_code.listing import Instruction


def instructions_per_tile(code: list[Instruction]) -> int:
    """The shortest trip round a main loop that passes all of its products and exponentials.

    Masking and other rare work lie on branches, which that trip avoids.
    """
    loops = {
        (target, index)
        for index, instruction in enumerate(code)
        for target in instruction.successors
        if target <= index
    }
    trips = [trip for first, last in loops if (trip := _trip(code, range(first, last)))]
    if not trips:
        raise SystemExit("no loop has both MMAs and exponentials")
    return min(trips)


def _trip(code: list[Instruction], body: range) -> int | None:
    products = [at for at in body if code[at].opcode.startswith("HGMMA")]
    exponentials = [at for at in body if code[at].opcode == "MUFU.EX2"]
    if not products or not exponentials:
        return None
    stops = sorted(products + exponentials)
    legs = [_distance(code, *leg) for leg in zip(stops, [*stops[1:], stops[0]], strict=True)]
    return sum(legs) if all(legs) else None


def _distance(code: list[Instruction], start: int, goal: int) -> int:
    """In instructions, or 0 if there is no way."""
    steps, waiting = {start: 0}, deque([start])
    while waiting:
        at = waiting.popleft()
        for successor in code[at].successors:
            if successor == goal:
                return steps[at] + 1
            if successor not in steps:
                steps[successor] = steps[at] + 1
                waiting.append(successor)
    return 0
