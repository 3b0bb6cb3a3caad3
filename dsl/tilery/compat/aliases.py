"""Where each module and name of Triton's is found in Tilery."""

from __future__ import annotations

#: The release whose language Tilery follows.
TRITON_VERSION = "3.9.0"

#: Modules that are the very same under either name, as are those within them.
MODULES = {
    "triton.language": "tilery.language",
    "triton.language.libdevice": "tilery.language.extra.libdevice",
    "triton.language.extra.cuda.libdevice": "tilery.language.extra.libdevice",
    "triton.knobs": "tilery.compat.knobs",
    "triton.testing": "tilery.testing",
}

#: Helpers in plain Python, written on Triton's public names. An installed Triton lends them.
BORROWED = (
    "triton._compile_warmup_state",
    "triton._internal_testing",
    "triton._utils",
    "triton.tools.mxfp",
    "triton.tools.ragged_tma",
)
#: Modules of ours that give what a borrowed one lacks, or take its place if there is no Triton.
RESERVES = {"triton._internal_testing": "tilery.compat.suite_helpers"}


def _from(home: str, names: str) -> dict[str, str]:
    return {name: f"{home}:{name}" for name in names.split()}


def _all_as(target: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), target)


_BASE_ERROR = _all_as("tilery:TileryError", "TritonError")
_COMPILE_ERRORS = _all_as(
    "tilery:CompileError",
    "CompilationError CompileTimeAssertionFailure UnsupportedLanguageConstruct",
)
_RUNTIME_ERRORS = {
    **_from("tilery", "OutOfResources"),
    **_all_as("tilery:KernelError", "InterpreterError"),
    **_all_as("tilery:CompileError", "PTXASError"),
    **_all_as("tilery:CallError", "AutotunerError"),
}
_JIT = _from(
    "tilery", "JITFunction KernelInterface MockTensor TensorWrapper constexpr_function reinterpret"
)
_AUTOTUNER = _from("tilery.runtime.autotuning", "Autotuner autotune")
_AUTOTUNER |= _from("tilery.runtime.decorators", "Config Heuristics heuristics")
_COMPILER = _from("tilery", "ASTSource CompiledKernel compile") | _COMPILE_ERRORS
_DRIVER = _from("tilery.compat.driver", "driver")
_KEY = _from("tilery.compat.driver", "triton_key")

#: The other modules, each with its names as `module:attribute`.
FACADES: dict[str, dict[str, str]] = {
    "triton": {
        "__version__": f"{__name__}:TRITON_VERSION",
        **_from("tilery", "aggregate cdiv compile jit must_use_result next_power_of_2"),
        **_from("tilery", "Config autotune heuristics set_allocator"),
        **_JIT | _BASE_ERROR | _COMPILE_ERRORS | _RUNTIME_ERRORS,
    },
    # It stays empty: with a "cpu" in it, PyTorch would compile our kernels with Triton's tools.
    "triton.backends": _from("tilery.compat.driver", "backends"),
    "triton.backends.compiler": _from("tilery", "GPUTarget")
    | _from("tilery.compat.driver", "BaseBackend"),
    "triton.compiler": _COMPILER,
    "triton.compiler.compiler": _COMPILER | _KEY,
    "triton.compiler.errors": _COMPILE_ERRORS,
    "triton.errors": _BASE_ERROR,
    "triton.runtime": _JIT | _AUTOTUNER | _RUNTIME_ERRORS | _DRIVER,
    "triton.runtime._allocation": {
        **_from("tilery", "set_allocator"),
        **_all_as("builtins:object", "NullAllocator"),
    },
    "triton.runtime.autotuner": _JIT | _AUTOTUNER | _RUNTIME_ERRORS | _DRIVER,
    "triton.runtime.cache": _KEY,
    "triton.runtime.driver": _DRIVER,
    "triton.runtime.errors": _RUNTIME_ERRORS | _BASE_ERROR,
    "triton.runtime.interpreter": _from("tilery.compat.driver", "InterpretedFunction"),
    "triton.runtime.jit": {
        **_JIT | _DRIVER,
        **_from("tilery", "jit"),
        **_from("tilery.frontend.python_kernel", "KernelParam"),
        **_from("tilery.compat.type_strings", "type_canonicalisation_dict"),
    },
    "triton.tools": {},
    "triton.tools.tensor_descriptor": _from("tilery", "TensorDescriptor"),
}
