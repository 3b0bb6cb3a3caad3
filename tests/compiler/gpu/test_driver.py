"""A process has one driver, so each of these starts another, with the stand-in or with none."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import stand_in

pytest.importorskip("cuda.bindings")
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in needs a C compiler")

MULTIPLY = """
import numpy as np, tilery
try:
    with tilery.target("{}"):
        print(tilery.ops.matmul(*np.ones((2, 64, 64), np.float16))[0, :1])
except tilery.TileryError as error:
    print(error)
"""


def python(*arguments, environment=None):
    command, root = [sys.executable, *arguments], Path(__file__).parents[3]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@needs_cc
def test_cases_on_the_stand_in(tmp_path):
    cases = Path(__file__).with_name("stand_in_cases.py")
    output = python(
        "-m", "pytest", "-q", cases, environment=stand_in.environment(tmp_path, "90,80")
    )
    assert " passed" in output


@needs_cc
def test_exports_on_the_stand_in(tmp_path):
    pytest.importorskip("triton")
    cases, environment = (
        Path(__file__).with_name("export_cases.py"),
        stand_in.environment(tmp_path, "90,80,100"),
    )
    assert " passed" in python("-m", "pytest", "-q", cases, environment=environment)


@needs_cc
@pytest.mark.parametrize(
    ("gpus", "expected"),
    [("", "CUDA_ERROR_NO_DEVICE"), ("75", "no code for the GPU `sm_75`"), ("120", "[64.]")],
)
def test_other_machines(tmp_path, gpus, expected):
    environment = stand_in.environment(tmp_path, gpus)
    assert expected in python("-c", MULTIPLY.format("cuda"), environment=environment)


@needs_cc
def test_the_command_for_a_gpu(tmp_path):
    pytest.importorskip("triton.backends.nvidia")
    options = "--small", "--rounds=1", "add", "matvec", "adam"
    output = python(
        "-m", "benchmarks.gpu", *options, environment=stand_in.environment(tmp_path, "90")
    )
    assert "Stand-in sm_90" in output
    assert len(re.findall(r"add 65536 f32 +\| [\d,.]+ ", output)) == 2
    assert len(re.findall(r"learning (matvec|adam) [\dx]+ +\| [\d,.]+ ", output)) == 3


@pytest.mark.parametrize("target", ["cuda", "cuda:sm_80"])
def test_without_a_driver(target):
    probe = [sys.executable, "-c", "import ctypes; ctypes.CDLL('libcuda.so.1')"]
    if subprocess.run(probe, capture_output=True).returncode == 0:
        pytest.skip("this machine has a driver")
    output = python("-c", MULTIPLY.format(target))
    assert "error[no-driver]: the target `cuda` needs an NVIDIA driver" in output
    assert "sim:sm_80" in output


def test_without_cuda_python():
    hidden = "import sys; sys.modules['cuda'] = None"
    assert "needs the package cuda-python" in python("-c", hidden + MULTIPLY.format("cuda"))
