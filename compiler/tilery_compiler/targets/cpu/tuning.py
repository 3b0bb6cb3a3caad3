"""The numbers in the passes and the code generator that depend on a processor's design.

None of them decides whether code is right. A cost counts instructions, as `OpDef.cost` does. The
size from which a single transformation pays stays in its own file.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    #: How much of the first-level and second-level caches a program's tiles can count on.
    l1_bytes: int = 16 << 10
    l2_bytes: int = 256 << 10
    #: Outputs above this share of the third-level cache bypass the caches. With 0, none does.
    streamed_share: float = 0
    #: In bytes. The hardware's own prefetching stops at each page, and is slow to start on a row.
    prefetch_distance: int = 2048
    #: The hardware prefetches no more rows than this at a time.
    most_streams: int = 16
    #: A loop that reads more rows than this gains less from our prefetches than they cost.
    most_prefetched: int = 4
    #: Memory delivers this many rows side by side at full speed, if they are this long.
    fast_streams: int = 8
    fast_stream_bytes: int = 4096
    #: The independent multiply-adds that keep the vector units busy: their number times latency.
    least_sums: int = 8
    #: Whether the instruction for two products of bf16 is quicker than two multiply-adds.
    pairs_bfloats: bool = False
    #: Whether it divides a vector as quickly as it corrects a product with the reciprocal.
    divides_quickly: bool = False
    gather_cost: int = 24
    #: Up to the first cost for a vector, a loop only waits for memory. Above the second, one
    #: vector at a time keeps the processor busy.
    memory_bound_cost: int = 16
    saturating_cost: int = 400
    #: The vectors in a step of a loop, and the most lanes in one that waits for latency.
    unroll: int = 4
    longest_step: int = 64


#: By how LLVM's name for a processor starts. The defaults come from timings on AMD's Zen 3.
_TUNINGS = {
    # Intel's servers already skip the read before a store, so only AMD's gain from streaming.
    "znver4": Tuning(streamed_share=7 / 16, pairs_bfloats=True, most_prefetched=8),
    "znver": Tuning(streamed_share=7 / 16, pairs_bfloats=True, divides_quickly=True),
    # Any Arm chip, since the widest have four vector units of four cycles. It has not been timed.
    "aarch64": Tuning(least_sums=16),
    "": Tuning(),
}


def tuning_for(processor: str) -> Tuning:
    return next(tuning for start, tuning in _TUNINGS.items() if processor.startswith(start))
