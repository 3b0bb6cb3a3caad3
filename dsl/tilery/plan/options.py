"""The keywords of a launch that are not the kernel's parameters."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilery.arrays.values import as_size, shown
from tilery_compiler.backend import Options
from tilery_compiler.diagnostics import CallError
from tilery_compiler.settings import flag

#: Triton's options for its own back ends. They are accepted, and change nothing.
_IGNORED = """
    allowed_dot_input_precisions arch backend_name clc cluster_dims
    deprecated_fp8_dot_operand_dtypes enable_reflect_ftz grf_mode
    instrumentation_mode ir_override kpack launch_pdl matrix_instr_nonkdim
    max_num_imprecise_acc_default min_shared_mem num_buffers_warp_spec num_consumer_groups
    ptx_options ptx_version reg_dec_producer reg_inc_consumer sanitize_overflow sched4reg
    supported_fp8_dtypes warp_size waves_per_eu
"""
_COUNTS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
_FLAGS = (
    "enable_persistent",
    "debug",
    "enable_fp_fusion",
    "enable_warp_specialization",
    "launch_cooperative_grid",
)
USED_OPTIONS = (*_COUNTS, *_FLAGS, "extern_libs")
ACCEPTED_OPTIONS = frozenset(
    (*USED_OPTIONS, "stream", "default_dot_input_precision", *_IGNORED.split())
)


def as_options(given: Mapping[str, Any]) -> Options:
    """From the options among `given`. None stands for an option's default."""
    chosen = {name: given[name] for name in USED_OPTIONS if given.get(name) is not None}
    chosen |= {name: as_size(f"`{name}`", chosen[name], None) for name in _COUNTS if name in chosen}
    chosen |= {name: bool(chosen[name]) for name in _FLAGS if name in chosen}
    if (warps := chosen.get("num_warps", 1)).bit_count() != 1:
        raise CallError("bad-option", f"`num_warps` must be a power of two, but it is {warps}")
    if "extern_libs" in chosen:
        chosen["extern_libs"] = _libraries(chosen["extern_libs"])
    if flag("TILERY_DEBUG", flag("TRITON_DEBUG")):
        chosen["debug"] = True
    may_fuse = chosen.get("enable_fp_fusion", flag("TRITON_DEFAULT_FP_FUSION", True))
    chosen["enable_fp_fusion"] = may_fuse and not flag("TRITON_FORCE_DISABLE_FP_FUSION")
    # Triton's own default, tf32, must not override a `dot`'s `allow_tf32=False`.
    default = str(given.get("default_dot_input_precision") or "").lower()
    precision = os.environ.get("TRITON_F32_DEFAULT") or ("" if default == "tf32" else default)
    return Options(**chosen, dot_precision=precision)


def stream_handle(stream: Any) -> int:
    """Of a stream of PyTorch, CuPy, Numba or cuda-python, or of a handle itself."""
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    is_wrapped = type(handle).__name__ in ("CUstream", "cudaStream_t")
    is_number = is_wrapped or hasattr(handle, "__index__")
    if isinstance(handle, bool) or not (is_number and 0 <= int(handle) < 2**64):
        message = f"`stream` must be a CUDA stream or its handle, but it is {shown(stream)}"
        raise CallError("bad-option", message)
    return int(handle)


def _libraries(paths: object) -> tuple[bytes, ...]:
    if not isinstance(paths, Mapping):
        message = f"`extern_libs` must be a dict of names and paths, but it is {shown(paths)}"
        raise CallError("bad-option", message)
    try:
        # `libdevice` is built in, and NVIDIA's would fit no other target.
        return tuple(Path(p).read_bytes() for name, p in paths.items() if name != "libdevice")
    except (OSError, TypeError) as error:
        message = f"cannot read a library of `extern_libs`: {error}"
        raise CallError("unreadable-file", message) from None
