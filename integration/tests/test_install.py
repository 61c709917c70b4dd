"""The package installs from a checkout, a git URL or a wheel, and uninstalls cleanly."""

import os
import re
import shutil
import zipfile

import pytest
from support.command import THROUGH_PERF
from support.files import names_in_output, qualnames
from support.install import python_with_wheel, python_without_wheel, wheel
from support.lab import MAP
from support.machine import PROGRAMS, ROOT, WORK, file_lock, provisioned, run_tool
from support.matrix import FREE_THREADED, VERSIONS


def test_the_wheel_is_for_every_python_and_has_all_its_files():
    assert wheel().name.endswith("-py2.py3-none-linux_x86_64.whl")
    names = zipfile.ZipFile(wheel()).namelist()
    assert {"perftramp/_native.so", "perftramp/py.typed", "perftramp.pth"} <= set(names)
    assert "perftramp/_preload.so" in names
    assert any(name.endswith(".data/scripts/perftramp") for name in names)
    assert sum("LICENSE" in name for name in names) == 2
    notices = zipfile.ZipFile(wheel()).read("perftramp/THIRD-PARTY-NOTICES.txt").decode()
    assert all(it in notices for it in ["inferno-", "dynasmrt-", "Intel Corporation", "\nstd; "])
    # These come from the table of versions, so a version without a row in matrix.txt fails here.
    (metadata,) = [name for name in names if name.endswith("/METADATA")]
    text = zipfile.ZipFile(wheel()).read(metadata).decode()
    assert re.findall(r"Programming Language :: Python :: ([\d.]+)", text) == [
        it for it in ["2.7", *VERSIONS] if it not in FREE_THREADED
    ]


def copy_of_checkout(folder):
    listed = run_tool(
        ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=ROOT
    )
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


def git_url(folder):
    git = ["git", "-C", copy_of_checkout(folder), "-c", "user.name=test", "-c", "user.email=test@"]
    for command in [["init"], ["add", "."], ["commit", "-m", "Copy the checkout"]]:
        run_tool([*git, *command])
    return f"git+file://{folder}"


def built_wheel(_):
    return wheel()


# 3.6 comes with pip 18.1.
@pytest.mark.parametrize(
    "base, source",
    [
        ("3.6", copy_of_checkout),
        pytest.param("3.11", git_url, marks=pytest.mark.long),
        ("3.6", built_wheel),
        ("debian", built_wheel),
    ],
)
def test_the_package_installs_works_and_uninstalls(lab, base, source):
    env = lab.folder / "an env"
    run_tool([provisioned(f"python/{base}"), "-m", "venv", env])
    python, program = env / "bin/python", env / "bin/perftramp"

    def files():
        return {path for path in env.rglob("*") if "__pycache__" not in path.parts}

    before = files()
    # This is the usual build without optimisation, which would take minutes.
    quick = {"CARGO_PROFILE_RELEASE_LTO": "off", "CARGO_PROFILE_RELEASE_OPT_LEVEL": "0"}
    quick["CARGO_TARGET_DIR"] = str(WORK / "quick")
    with file_lock(f"install-{source is built_wheel}"):
        install = [python, "-m", "pip", "install", source(lab.folder / "source")]
        run_tool(install, env={**os.environ, **quick}, cwd=lab.folder)
    shutil.rmtree(lab.folder / "source", ignore_errors=True)

    done = lab.run(python, PROGRAMS / "chain.py", env=MAP.env)
    assert "Cart.total" in qualnames(names_in_output(lab, MAP, done.pid))
    assert run_tool([program, "--version"]).split() == ["perftramp", wheel().name.split("-")[1]]

    run_tool([python, "-m", "pip", "uninstall", "-y", "perftramp"])
    assert files() == before and not list(env.rglob("*perftramp*"))
    assert lab.run(python, PROGRAMS / "state.py", env=MAP.env).result["active"] is None


@pytest.mark.long
@pytest.mark.parametrize("installer", [["pipx", "install"], ["uv", "tool", "install"]])
def test_the_command_installed_on_its_own_profiles_another_interpreter(lab, installer):
    tool = python_with_wheel("3.11", "pipx", "uv").with_name(installer[0])
    folders = dict.fromkeys(["PIPX_HOME", "UV_TOOL_DIR"], str(lab.folder / "tools"))
    folders.update(dict.fromkeys(["PIPX_BIN_DIR", "UV_TOOL_BIN_DIR"], str(lab.folder / "bin")))
    run_tool([tool, *installer[1:], wheel()], env={**os.environ, **folders}, cwd=lab.folder)
    program = [provisioned("python/3.6"), PROGRAMS / "shares.py", 0.2]
    for flags in [], [THROUGH_PERF]:
        record = [lab.folder / "bin/perftramp", "record", "-f", "table", *flags]
        assert "spin (" in lab.run(*record, *program).out
    path = f"{python_without_wheel('3.8').parent}:{os.environ['PATH']}"
    checked = lab.run(lab.folder / "bin/perftramp", "doctor", env={"PATH": path})
    assert "python3 is CPython 3.8" in checked.out
