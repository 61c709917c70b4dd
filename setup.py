"""Builds the one wheel: the library and the program with cargo, beside the package and the .pth."""

import json
import os
import re
import shlex
import shutil
import subprocess
from functools import lru_cache
from pathlib import Path
from typing import Dict, List, Tuple

from setuptools import Command, Distribution, setup
from setuptools.command.build_py import build_py

try:
    from setuptools.command.bdist_wheel import bdist_wheel
except ImportError:
    from wheel.bdist_wheel import bdist_wheel

ROOT = Path(__file__).resolve().parent


@lru_cache(maxsize=None)
def cargo_build() -> Dict[str, str]:
    """Build, and return the paths of the "cdylib" and the "bin"."""
    search = os.pathsep.join([os.environ.get("PATH", ""), os.path.expanduser("~/.cargo/bin")])
    cargo = shutil.which("cargo", path=search)
    if cargo is None:
        raise SystemExit(
            "error: building perftramp needs Rust 1.88 or later; install it with rustup"
        )
    built = {}
    # One at a time, so that the program's dependencies switch on no features in the library's.
    for package, kind in [("perftramp-runtime", "cdylib"), ("perftramp-cli", "bin")]:
        command = [cargo, "build", "--release", "--locked", "--package", package]
        command += ["--message-format=json-render-diagnostics"]
        for line in subprocess.check_output(command, cwd=str(ROOT)).splitlines():
            message = json.loads(line)
            if message["reason"] == "compiler-artifact" and message["target"]["kind"] == [kind]:
                built[kind] = message["filenames"][0]
    return built


def compile_preload(target: str) -> None:
    """Build the small library for LD_PRELOAD. Its source says why it must depend on nothing."""
    command = [*shlex.split(os.environ.get("CC", "cc")), "-std=gnu11", "-O2", "-Wall", "-fPIC"]
    # Some compilers would otherwise add calls to functions that only glibc has.
    command += ["-shared", "-nostdlib", "-fno-builtin", "-fno-stack-protector", "-U_FORTIFY_SOURCE"]
    command += ["-Wl,--hash-style=both,-z,relro,-z,now,-z,noexecstack"]
    # Landing pads, and the note that says so. gcc has this option from version 8.
    trial = [*command, "-fcf-protection", "-fsyntax-only", "-xc", os.devnull]
    if subprocess.call(trial, stderr=subprocess.DEVNULL) == 0:
        command.append("-fcf-protection")
    subprocess.check_call([*command, str(ROOT / "runtime/preload/preload.c"), "-o", target])


class BuildPackage(build_py):
    def run(self) -> None:
        # Modules of an earlier build must not get into this one.
        shutil.rmtree(self.build_lib, ignore_errors=True)
        super().run()
        for target, source in self.extra_files().items():
            shutil.copy(source, target)
        compile_preload(self.preload_path())

    def preload_path(self) -> str:
        return os.path.join(self.build_lib, "perftramp/_preload.so")

    def extra_files(self) -> Dict[str, str]:
        sources = {
            "perftramp/_native.so": cargo_build()["cdylib"],
            "perftramp/perftramp.h": str(ROOT / "runtime/include/perftramp.h"),
            "perftramp.pth": str(ROOT / "runtime/python/perftramp.pth"),
        }
        return {os.path.join(self.build_lib, name): path for name, path in sources.items()}

    def get_outputs(self, include_bytecode: bool = True) -> List[str]:
        """An old pip installs without a wheel, and later removes only what is listed here."""
        return [*super().get_outputs(include_bytecode), *self.extra_files(), self.preload_path()]


class BuildProgram(Command):
    user_options = []

    def initialize_options(self) -> None:
        self.build_dir = None

    def finalize_options(self) -> None:
        self.set_undefined_options("build", ("build_scripts", "build_dir"))

    def get_source_files(self) -> Tuple[str, ...]:
        return ()

    def run(self) -> None:
        self.mkpath(self.build_dir)
        shutil.copy(cargo_build()["bin"], self.build_dir)


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class WheelForEveryPython(bdist_wheel):
    def get_tag(self) -> Tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    name="perftramp",
    version=re.search(r'^version = "(.+)"', (ROOT / "Cargo.toml").read_text(), re.M).group(1),
    description="Python names in Linux perf, for CPython 3.6-3.11",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT OR Apache-2.0",
    keywords=["perf", "profiling", "flamegraph"],
    classifiers=[
        "Operating System :: POSIX :: Linux",
        "Programming Language :: Python :: Implementation :: CPython",
        *(f"Programming Language :: Python :: 3.{minor}" for minor in range(6, 12)),
        "Topic :: Software Development :: Debuggers",
        "Typing :: Typed",
    ],
    python_requires=">=3.6",
    package_dir={"": "runtime/python"},
    packages=["perftramp"],
    py_modules=["_perftramp_boot", "_perftramp_old"],
    package_data={"perftramp": ["py.typed", "*.pyi"]},
    scripts=["perftramp"],
    zip_safe=False,
    distclass=NativeDistribution,
    cmdclass={
        "build_py": BuildPackage,
        "build_scripts": BuildProgram,
        "bdist_wheel": WheelForEveryPython,
    },
)
