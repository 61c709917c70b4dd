"""perftramp works beside other hooks, debuggers, sub-interpreters and coroutine libraries."""

import json
import socket

import pytest
from support.compiler import compiled
from support.files import names_in_output, qualnames
from support.install import has_gevent, python_with_tools
from support.lab import TIMEOUT
from support.machine import PROGRAMS
from support.perf import assert_nearly_all

DEBUGGED = PROGRAMS / "debugged.py"


def with_other_tools(version):
    path = f"{PROGRAMS}:{compiled(PROGRAMS / 'hooks.c', version).parent}"
    # The debug allocator catches any block of ours that CPython misreads or frees wrongly.
    return {"PYTHONPATH": path, "PYTHONMALLOC": "debug"}


def run_check(lab, python, version, setup, check):
    env = {**setup.settings, **with_other_tools(version)}
    done = lab.run(python, PROGRAMS / "neighbours.py", check, setup.backend, env=env)
    assert done.err == ""
    return [
        name.split(".<locals>.")[-1] for name in qualnames(names_in_output(lab, setup, done.pid))
    ]


@pytest.mark.parametrize(
    "check",
    [
        "earlier_hook",
        "earlier_hook_leaves_first",
        "later_hook",
        "later_hook_leaves_last",
        "later_hook_passes_only_some_frames_on",
        "mode_changes_behind_a_debugger",
        "exception_inside_is_active",
        "trial_frame_at_the_recursion_limit",
        "no_index_left",
        "sub_interpreter",
        "profilers",
        "deactivated_deep_in_the_stack",
        "toggled_under_threads",
        "pending_exception",
        "errno_kept",
    ],
)
def test_perftramp_and_the_other_tool_both_work(lab, python, version, setup, check):
    names = run_check(lab, python, version, setup, check)
    assert "named" in names and "unnamed" not in names


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 40), marks=pytest.mark.long)])
def test_hooks_modes_and_activation_can_change_in_any_order(lab, python, version, seeds):
    for seed in seeds:
        program = [python, PROGRAMS / "neighbours.py", "random_changes", seed]
        done = lab.run(*program, env=with_other_tools(version))
        assert done.result > 50 and done.err == ""


def test_co_extra_is_shared(lab, python, version, setup):
    names = run_check(lab, python, version, setup, "co_extra")
    found = [name for name in names if name.endswith(("before", "after", "never"))]
    assert found == ["Class.before", "Class.after", "Class.never"]


@pytest.mark.slow
def test_names_work_after_the_interpreter_restarts(lab, perf, python, version, setup):
    host = compiled(PROGRAMS / "restarting.c", version, embed=True)
    runs = [f"import os, leaf\ndef {name}(): leaf.leaf()\n{name}()" for name in ["one", "two"]]
    done = perf.record(setup, host, python, *runs)
    chains = [it.chain for it in perf.busy_samples()]
    half = len(chains) * 2 // 5
    assert_nearly_all(chains[:half], ["<module>", "one", "leaf"])
    assert_nearly_all(chains[-half:], ["<module>", "two", "leaf"])
    assert done.warnings == []


@pytest.mark.parametrize("library", ["asyncio", "greenlet", "gevent"])
@pytest.mark.slow
def test_switched_stacks_have_the_right_callers(perf, version, setup, library):
    if library == "gevent" and not has_gevent(version):
        pytest.skip(f"gevent cannot be installed on {version}")
    perf.record(setup, python_with_tools(version), PROGRAMS / "switching.py", library)
    chains = [it.chain for it in perf.busy_samples()]
    if library == "asyncio":
        inside = "with_asyncio.<locals>."
        expected = ["Handle._run", f"{inside}busy", f"{inside}inner", "leaf"]
        assert_nearly_all([chain[-4:] for chain in chains], expected)
    else:
        # In mixed mode the C stack continues into the code that started the greenlet.
        whole = setup.name in ("map", "deep")
        assert_nearly_all([it if whole else it[-3:] for it in chains], ["busy", "inner", "leaf"])


def test_coverage_py_works_while_enabled(lab, version, setup):
    python = python_with_tools(version)
    done = lab.run(python, "-m", "coverage", "run", DEBUGGED, env=setup.env)
    assert "named" in qualnames(names_in_output(lab, setup, done.pid))
    lab.run(python, "-m", "coverage", "json", "-o", "coverage.json")
    files = json.loads((lab.folder / "coverage.json").read_text())["files"]
    assert breakpoint_line() in files[str(DEBUGGED)]["executed_lines"]


def breakpoint_line():
    return DEBUGGED.read_text().splitlines().index("    return answer  # The breakpoint.") + 1


class Editor:
    """The client's side of the Debug Adapter Protocol."""

    def __init__(self, connection):
        self.stream, self.count = connection.makefile("rwb"), 0

    def send(self, command, **arguments):
        self.count += 1
        request = {"seq": self.count, "type": "request", "command": command, "arguments": arguments}
        body = json.dumps(request).encode()
        self.stream.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.stream.flush()

    def until(self, name):
        while True:
            length = int(self.stream.readline().split()[1])
            self.stream.readline()
            message = json.loads(self.stream.read(length))
            if name in (message.get("event"), message.get("command")):
                return message.get("body")

    def ask(self, command, **arguments):
        self.send(command, **arguments)
        return self.until(command)


@pytest.mark.slow
def test_debugpy_stops_at_a_breakpoint_in_a_named_function(lab, version, setup):
    python = python_with_tools(version)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(TIMEOUT)
        debugpy = ["-m", "debugpy", "--connect", f"127.0.0.1:{server.getsockname()[1]}"]
        env = {**setup.env, "PYDEVD_DISABLE_FILE_VALIDATION": "1"}
        program = lab.start(python, *debugpy, "--wait-for-client", DEBUGGED, setup.backend, env=env)
        with server.accept()[0] as connection:
            connection.settimeout(TIMEOUT)
            editor = Editor(connection)
            editor.ask("initialize", adapterID="test", pathFormat="path", linesStartAt1=True)
            # Without this, the last debugpy for 3.6 stops and does not say so.
            editor.ask("setDebuggerProperty", multiThreadsSingleNotification=True)
            editor.ask("attach")
            lines = [{"line": breakpoint_line()}]
            editor.ask("setBreakpoints", source={"path": str(DEBUGGED)}, breakpoints=lines)
            editor.send("configurationDone")
            thread = editor.until("stopped")["threadId"]
            top = editor.ask("stackTrace", threadId=thread)["stackFrames"][0]
            assert editor.ask("evaluate", expression="answer", frameId=top["id"])["result"] == "42"
            editor.send("continue", threadId=thread)
            done = program.finish()
    assert done.out.endswith("active: True\n")
    assert "named" in qualnames(names_in_output(lab, setup, done.pid))
