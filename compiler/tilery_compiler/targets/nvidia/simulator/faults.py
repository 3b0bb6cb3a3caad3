"""What goes wrong in PTX. The code that knows the instruction at hand adds its place."""

from __future__ import annotations

from tilery_compiler.targets.nvidia.simulator.syntax import Instruction


class BadPtx(Exception):
    """Text that is not PTX, or not the part of it that is simulated."""


class ThreadFault(Exception):
    """A thread did what hardware would refuse, or would get right only by luck.

    `message` continues "thread 3 of program (0, 0, 0) ...". `thread` counts through the batch, and
    `earlier` is the other instruction of a hazard.
    """

    def __init__(
        self,
        code: str,
        message: str,
        thread: int | None = None,
        *,
        earlier: Instruction | None = None,
        help: str | None = None,
    ) -> None:
        super().__init__(message)
        self.code, self.message, self.thread = code, message, thread
        self.earlier, self.help = earlier, help
