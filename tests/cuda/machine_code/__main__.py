"""python -m machine_code CUBIN: prints the instructions for each tile, or fails with the hazards.

The cubin must have line information.
"""

import sys
from pathlib import Path

from machine_code.hazards import find_hazards
from machine_code.listing import disassemble, parse
from machine_code.tile_cost import instructions_per_tile

code = parse(disassemble(Path(sys.argv[1])))
if not any(instruction.frames for instruction in code):
    sys.exit("the cubin has no line information; compile it with --generate-line-info")
if hazards := find_hazards(code):
    sys.exit("\n".join(hazards[:10]))
print(instructions_per_tile(code))
