"""What an exported function returns."""

import enum


class ExportStatus(enum.IntEnum):
    """Programs are compiled against these numbers, so only add."""

    OK = 0
    NULL = 1
    ALIGNMENT = 2
    SHAPE = 3
    STRIDES = 4
    ALIAS = 5
    REQUIRE = 6
    RANGE = 7
    NOT_COMPILED = 8
    MEMORY = 9
    ASSERTION = 10
    DEADLOCK = 11

    @property
    def c_name(self) -> str:
        return f"TILERY_ERROR_{self.name}" if self else "TILERY_OK"
