"""Checks the offsets that we read, and the files that we write, with independent tools."""

import re
import stat

import pytest
from support.files import names_in_images, read_jitdump, read_map
from support.lab import JITDUMP, MAP, map_path
from support.machine import PROGRAMS, WORK, run_tool
from support.matrix import INTERPRETERS

CHAIN = PROGRAMS / "chain.py"


@pytest.mark.parametrize("version", [*INTERPRETERS, "frame-pointers"])
def test_the_offset_table_agrees_with_the_headers(lab, python):
    table = lab.run(python, PROGRAMS / "api.py", "layout").result
    (lab.folder / "fields.h").write_text("".join(f"FIELD({field})\n" for field in table))
    include = run_tool(
        [python, "-c", "import sysconfig; print(sysconfig.get_config_var('INCLUDEPY'))"]
    )
    program = lab.folder / "layout"
    run_tool(
        ["gcc", f"-I{include.strip()}", f"-I{lab.folder}", PROGRAMS / "layout.c", "-o", program]
    )
    assert len(table) > 15
    assert dict(zip(table, map(int, run_tool([program]).split()))) == table


def test_the_linux_perf_data_crate_reads_the_jitdump(lab, python):
    done = lab.run(python, CHAIN, env=JITDUMP.env)
    dump = read_jitdump(lab.files / f"jit-{done.pid}.dump")
    functions = dump["functions"]
    assert {dump["pid"], *(it["pid"] for it in functions)} == {done.pid}
    assert all(it["unwinds"] for it in functions)
    # Distinct code gives distinct build ids.
    for field in "index", "address", "code":
        assert len({str(it[field]) for it in functions}) == len(functions)
    (total,) = [it for it in functions if it["name"] == f"py::Cart.total:{CHAIN}"]
    line = CHAIN.read_text().splitlines().index("    def total(self):") + 1
    ends = total["address"], total["address"] + len(total["code"])
    assert total["lines"] == [[address, str(CHAIN), line] for address in ends]


def test_images_grow_and_hold_the_names_of_the_map(lab, python):
    done = lab.run(python, PROGRAMS / "growth.py", "distinct", 6000, env=MAP.env)
    entries = read_map(map_path(done.pid))
    assert len(entries) > 6000 and len(list(lab.files.glob("*.so"))) == 3
    assert sorted(names_in_images(lab, done.pid)) == sorted(name for _, _, name in entries)
    ranges = sorted((start, start + size) for start, size, _ in entries)
    assert all(before[1] <= after[0] for before, after in zip(ranges, ranges[1:]))


@pytest.mark.parametrize("version", ["3.11"])
def test_files_are_private_and_no_page_is_both_writable_and_executable(lab, python, setup):
    server = lab.start(python, PROGRAMS / "server.py", env=setup.env, umask=0)
    server.read_line()
    for path in [*lab.files.iterdir(), *([] if setup.uses_jitdump else [map_path(server.pid)])]:
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    executable, writable = set(), set()
    with open(f"/proc/{server.pid}/maps") as maps:
        for line in maps:
            addresses, rights, offset, _, _, *path = line.split()
            assert not {"w", "x"} <= set(rights), line
            if path and path[0].startswith(str(lab.files)):
                start, end = (int(it, 16) for it in addresses.split("-"))
                pages = {(path[0], int(offset, 16) + at) for at in range(0, end - start, 4096)}
                (executable if "x" in rights else writable).update(pages)
    assert executable and not executable & writable


@pytest.mark.parametrize("version", ["3.11"])
def test_the_library_does_not_link_libpython_and_libdw_can_read_it(python):
    (library,) = (WORK / "envs/3.11").glob("lib/*/site-packages/perftramp/_native.so")
    assert "python" not in run_tool(["readelf", "--dynamic", library])
    assert not re.search(r" U _?Py", run_tool(["nm", "--dynamic", library]))
    # perf's libdw unwinder assumes that code lies at its file offset.
    ((offset, address),) = re.findall(
        r"LOAD +(\w+) (\w+) .* R E", run_tool(["readelf", "-lW", library])
    )
    assert int(offset, 16) == int(address, 16)
