import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

EXAMPLE = Path(__file__).parents[2] / "examples" / "tensor_parallel.py"


def test_two_processes_share_a_cold_cache(tmp_path):
    settings = {
        "TILERY_CACHE_DIR": str(tmp_path / "tilery"),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, *loopback, EXAMPLE, "--compiler=aot_eager"],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stderr
    assert sorted(line.partition(" within")[0] for line in done.stdout.splitlines()) == [
        f"rank {rank}, {way}: matches one process"
        for rank in "01"
        for way in ("aot_eager", "eager")
    ]
    assert any((tmp_path / "tilery").iterdir())
