"""Names for the scratch arrays and the variables of the kernels that are written."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import count

#: The keywords and the built-ins that the written kernels may need.
_RESERVED = """
    and arange assert associative_scan atomic_add axis break broadcast_to cast cdiv const continue
    cumprod cumsum dot else false floor fmod fn for full gather if import in inf is libdevice max
    maximum min minimum nan none not or permute prefetch program_id range reduce reduce_or reshape
    return sum trans true where while zeros
"""


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {*_RESERVED.split(), *taken}
        #: Helpers of several kernels may come to stand in one file.
        self.helper_prefix = ""

    def fresh(self, hint: str) -> str:
        stem = re.sub(r"\W", "_", hint)
        numbered = (f"{stem}{'_' * stem[-1].isdigit()}{number}" for number in count(1))
        name = stem if stem not in self.taken else next(n for n in numbered if n not in self.taken)
        self.taken.add(name)
        return name
