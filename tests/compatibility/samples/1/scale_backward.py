import tilery
import tilery.language as tl


@tilery.jit
def scale_backward(source, target, n, factor, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + i, factor * tl.load(source + i, mask=i < n), mask=i < n)
