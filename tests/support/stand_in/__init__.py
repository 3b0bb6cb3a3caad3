"""A stand-in for NVIDIA's driver library, backed by the simulator.

    python tests/support/stand_in/__init__.py COMMAND...

runs a command whose cuda-python finds it. STAND_IN_GPUS lists the capabilities of its devices,
as in 90,80.

It refuses what NVIDIA's documentation forbids, such as a handle of another context, a misaligned
tensor map or large shared memory that was not asked for. It does queued work only when something
waits for it, so a missing wait gives a wrong result. It cannot serve PyTorch or Triton, so the
tests imitate CUDA tensors.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path


def environment(folder, gpus):
    """Builds the library in `folder`, and gives the variables under which a process finds it."""
    here = Path(__file__).parent
    options = [
        "-shared",
        "-fPIC",
        "-Wl,-Bsymbolic",
        "-Wl,-soname,libcuda.so.1",
        "-o",
        Path(folder, "libcuda.so.1"),
    ]
    subprocess.run(["cc", *options, here / "libcuda.c"], check=True)
    found = {**os.environ, "STAND_IN_GPUS": gpus}
    for name, first in {"LD_LIBRARY_PATH": folder, "PYTHONPATH": here.parents[1]}.items():
        found[name] = os.pathsep.join(filter(None, [str(first), found.get(name)]))
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        variables = environment(folder, os.environ.get("STAND_IN_GPUS", "90,80"))
        sys.exit(subprocess.run(sys.argv[1:], env=variables).returncode)
