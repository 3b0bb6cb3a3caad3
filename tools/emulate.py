"""Runs Python for another system on x86-64 Linux, with a wheel of this tree installed.

    python tools/emulate.py arm -m tilery run softmax       # Linux on Arm, under QEMU
    python tools/emulate.py windows -m pytest tests/compiler/test_cache.py   # under Wine

The emulator comes from Debian, Python from conda-forge by way of micromamba, and the rest from pip.
Each system takes about 1 GB in `.venv/`. Kernels get three threads, however many cores there are.
`QEMU_CPU=cortex-a53` picks a processor without extensions.
"""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VERSION = "3.11"
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")


def run(*command: object, **settings: str) -> None:
    subprocess.run([str(word) for word in command], check=True, env=os.environ | settings)


class Guest:
    name: str
    #: The Debian package of each program that it needs.
    programs: dict[str, str]
    conda_platform: str
    conda_packages: tuple[str, ...] = ()
    wheel_platforms: tuple[str, ...]
    #: pip judges markers by the host, and so misses these.
    also_needs: tuple[str, ...] = ()
    site_packages: str

    def __init__(self) -> None:
        self.home = ROOT / ".venv" / self.name

    def adapt(self) -> None:
        """Makes a new installation of Python start."""
        raise NotImplementedError

    def python(self, arguments: list[str], settings: dict[str, str]) -> int:
        raise NotImplementedError

    def install(self) -> None:
        require(self.programs)
        project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
        needs = [
            *project["dependencies"],
            *project["optional-dependencies"]["test"],
            *self.also_needs,
        ]
        stamp = self.home / "needs.txt"
        if not stamp.exists() or stamp.read_text().splitlines() != needs:
            self._install_python()
            self._pip_install(*needs)
            stamp.write_text("\n".join(needs))
        self._install_wheel()

    def _install_python(self) -> None:
        if not shutil.which("micromamba"):
            sys.exit("error: `micromamba` is needed, to fetch Python for another system")
        shutil.rmtree(self.home, ignore_errors=True)
        place = "--prefix", self.home, "--platform", self.conda_platform
        source = "--override-channels", "--channel", "conda-forge"
        packages = f"python={VERSION}", *self.conda_packages
        run("micromamba", "create", "-qy", *place, *source, *packages, CONDA_OVERRIDE_GLIBC="2.34")
        self.adapt()

    def _pip_install(self, *what: object) -> None:
        platforms = (f"--platform={each}" for each in self.wheel_platforms)
        target = "--target", self.home / self.site_packages, "--python-version", VERSION
        options = "--upgrade", "--only-binary=:all:", "--no-warn-conflicts"
        run(*PIP, "install", *options, *target, *platforms, *what)

    def _install_wheel(self) -> None:
        """From a copy, since a build in place would keep files that have been removed since."""
        with tempfile.TemporaryDirectory() as temporary:
            copy, litter = Path(temporary), shutil.ignore_patterns("__pycache__", "*.egg-info")
            for name in ("compiler", "dsl", "grammar", "specs"):
                shutil.copytree(ROOT / name, copy / name, ignore=litter)
            for name in ("pyproject.toml", "README.md"):
                shutil.copy(ROOT / name, copy)
            files = sorted(path for path in copy.rglob("*") if path.is_file())
            digest = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
            stamp = self.home / "wheel.txt"
            if not stamp.exists() or stamp.read_text() != digest:
                run(*PIP, "wheel", "--no-deps", "--wheel-dir", copy, copy)
                self._pip_install("--no-deps", *copy.glob("*.whl"))
                stamp.write_text(digest)


class Arm(Guest):
    name = "arm"
    programs = {"qemu-aarch64": "qemu-user"}  # noqa: RUF012
    conda_platform = "linux-aarch64"
    conda_packages = ("sysroot_linux-aarch64=2.34",)
    wheel_platforms = tuple(f"manylinux_2_{minor}_aarch64" for minor in range(17, 35))
    wheel_platforms += ("manylinux2014_aarch64",)
    site_packages = f"lib/python{VERSION}/site-packages"

    def adapt(self) -> None:
        """Python takes the script for `sys.executable`, so its children are emulated as well."""
        script, real = self.home / "bin/guest", self.home / f"bin/python{VERSION}"
        libraries = self.home / "aarch64-conda-linux-gnu/sysroot"
        command = shlex.join(map(str, ["qemu-aarch64", "-L", libraries, "-0", script, real]))
        script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        script.chmod(0o755)

    def python(self, arguments: list[str], settings: dict[str, str]) -> int:
        # QEMU's default has pointer authentication, which it emulates very slowly.
        settings = {"QEMU_CPU": "neoverse-n1"} | settings
        return subprocess.run([self.home / "bin/guest", *arguments], env=settings).returncode


class Windows(Guest):
    name = "windows"
    programs = {"wine": "wine wine64", "ld": "binutils"}  # noqa: RUF012
    conda_platform = "win-64"
    wheel_platforms = ("win_amd64",)
    also_needs = ("colorama",)
    site_packages = "Lib/site-packages"

    def adapt(self) -> None:
        shutil.rmtree(self.home / "lib", ignore_errors=True)  # Wine could take it for `Lib`.
        # Rust's standard library gets random numbers from a DLL that came after Wine 8.
        (forward := self.home / "bcryptprimitives.def").write_text(
            "EXPORTS ProcessPrng = advapi32.SystemFunction036\n"
        )
        run("ld", "-mi386pep", "--shared", "--entry=0", forward, "-o", forward.with_suffix(".dll"))

    def python(self, arguments: list[str], settings: dict[str, str]) -> int:
        # Without these four Wine opens no dialog. Its own C library is too small for NumPy.
        libraries = "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=;ucrtbase=n,b"
        settings = settings | {
            "WINEPREFIX": str(self.home / "wine"),
            "WINEPATH": f"Z:{self.home}/Library/bin",
            "WINEDLLOVERRIDES": libraries,
            "WINEDEBUG": "-all",
        }
        # Python cannot start there on a stream that is a file, so it gets pipes.
        command = ["wine", str(self.home / "python.exe"), *arguments]
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        wine = subprocess.Popen(command, env=settings, bufsize=0, **streams)
        try:
            wine.stdin.close()
            while piece := wine.stdout.read(4096):
                sys.stdout.buffer.write(piece)
                sys.stdout.flush()
            return wine.wait()
        finally:
            subprocess.run(["wineserver", "--kill"], env=settings)


def require(programs: dict[str, str]) -> None:
    packages = " ".join(names for program, names in programs.items() if not shutil.which(program))
    if not packages:
        return
    if not shutil.which("apt-get"):
        sys.exit(f"error: install what Debian calls: {packages}")
    apt = ["apt-get"] if os.geteuid() == 0 else ["sudo", "apt-get"]
    run(*apt, "update")
    run(*apt, "install", "--yes", "--no-install-recommends", *packages.split())


def main(arguments: list[str]) -> int:
    guests = {guest.name: guest for guest in (Arm, Windows)}
    if not arguments or arguments[0] not in guests:
        sys.exit(__doc__)
    # The first would hide the wheel, and the second makes each start take many times as long.
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
        os.environ.pop(name, None)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no emulator is left.
    guest = guests[arguments[0]]()
    try:
        guest.install()
    except subprocess.CalledProcessError as error:
        sys.exit(f"error: `{shlex.join(error.cmd)}` failed")
    settings = {"TILERY_NUM_THREADS": "3", **os.environ, "EMULATED_SYSTEM": guest.name}
    return guest.python(arguments[1:], settings)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
