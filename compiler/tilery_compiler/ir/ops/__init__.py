"""Every op of the IR, each defined once.

The builder, the verifier, the parser, the folder, the interpreter and the back ends all read these
records. Ops never convert: their operands agree in shape and type, and front ends make them so.
"""

from tilery_compiler.ir.ops.arrays import *  # noqa: F403
from tilery_compiler.ir.ops.assembly import *  # noqa: F403
from tilery_compiler.ir.ops.control import *  # noqa: F403
from tilery_compiler.ir.ops.elementwise import *  # noqa: F403
from tilery_compiler.ir.ops.memory import *  # noqa: F403
from tilery_compiler.ir.ops.tiles import *  # noqa: F403
