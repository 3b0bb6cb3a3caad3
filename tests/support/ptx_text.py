"""Runs a few lines of PTX in the simulator."""

import numpy as np

from tilery_compiler.targets.nvidia.simulator.kernel import DecodedKernel
from tilery_compiler.targets.nvidia.simulator.memory import Region
from tilery_compiler.targets.nvidia.simulator.parser import parse
from tilery_compiler.targets.nvidia.simulator.syntax import TYPES

SHARED_BYTES = 8192


def module(body, target="sm_90a", arrays=0):
    """`%a0`, `%a1` and so on hold the arrays' addresses, and `%t` the thread's number."""
    parameters = ", ".join(f".param .u64 p{i}" for i in range(arrays))
    loads = " ".join(f"ld.param.u64 %a{i}, [p{i}];" for i in range(arrays))
    return (
        f".version 8.0\n.target {target}\n.address_size 64\n"
        f".extern .shared .align 1024 .b8 smem[];\n.visible .entry k({parameters}) {{\n"
        ".reg .b8 %c<9>; .reg .b16 %h<9>; .reg .b32 %r<9>, %t; .reg .b64 %d<9>, %a<9>;\n"
        f".reg .pred %p<9>; mov.u32 %t, %tid.x; {loads}\n{body}\n}}\n"
    )


def run(body, *arrays, threads=64, blocks=1, target="sm_90a"):
    kernel = DecodedKernel(parse(module(body, target, len(arrays))))
    parameters = [np.uint64(array.ctypes.data).tobytes() for array in arrays]
    regions = [Region.of(array, f"array {i}") for i, array in enumerate(arrays)]
    kernel.launch((blocks, 1, 1), parameters, regions, threads=threads, shared_bytes=SHARED_BYTES)


def lanewise(body, result, *operands):
    """What `body` leaves in `%0`, of the PTX type `result`, from `%1` and on: a lane a value."""
    count = max(map(len, operands))
    threads = -(-count // 32) * 32
    out = np.zeros(threads * TYPES[result].size, np.uint8).view(TYPES[result].element)
    arrays = [out, *(np.resize(operand, threads) for operand in operands)]
    accesses = []
    for place, array in enumerate(arrays):
        size = array.nbytes // threads
        register = f"%{ {1: 'c', 2: 'h', 4: 'r', 8: 'd'}[size] }{place}"
        body = body.replace(f"%{place}", register)
        access = (
            f"ld.b{8 * size} {register}, [%d8];" if place else f"st.b{8 * size} [%d8], {register};"
        )
        accesses.append(f"mad.wide.u32 %d8, %t, {size}, %a{place}; {access}")
    run("\n".join([*accesses[1:], body, accesses[0]]), *arrays, threads=threads)
    return out[: count * len(out) // threads]
