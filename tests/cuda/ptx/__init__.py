"""An emulator that runs the PTX that Triton compiles on CPU tensors, and checks its bounds, alignment and races.

After `install(capability)`, `kernel[grid](...)` goes through Triton's own argument binder and compiler, and then runs
here: `driver` takes the launch, `program` parses the PTX, and `launch` steps through it. See docs/development.md.
"""

# Importing these registers their instructions.
from tests.cuda.ptx import arithmetic, bits, collectives, memory, tensor_cores  # noqa: F401
from tests.cuda.ptx.driver import COMPILED, install
from tests.cuda.ptx.launch import COUNTS, NOTES, Fault
from tests.cuda.ptx.machine_code import unwritten_registers
from tests.cuda.ptx.program import UnknownInstruction

__all__ = ["COMPILED", "COUNTS", "NOTES", "Fault", "UnknownInstruction", "install", "unwritten_registers"]
