"""Opens the command's outputs in Chromium or Firefox."""

import json
import shutil

from .machine import ROOT, need, provisioned

#: The names that each browser's program can have.
PROGRAM_NAMES = {"chromium": ["chromium"], "firefox": ["firefox-esr", "firefox"]}


def run_in_browser(lab, script, *arguments, browser="chromium"):
    """Run one of the scripts in browser/, and return what it has seen."""
    program = next(filter(None, map(shutil.which, PROGRAM_NAMES[browser])), None)
    need(program and shutil.which("node"), f"{browser} and Node.js")
    command = ["node", ROOT / "integration/browser" / script, program, *arguments]
    result = lab.run(*command, env={"NODE_PATH": provisioned("node_modules")}).result
    assert result["problems"] == []
    return result


def use_page(lab, name, *steps, browser="chromium"):
    """Return what the page shows at first, and after each step. use_page.cjs describes both."""
    arguments = [lab.folder / name, json.dumps(steps)]
    return run_in_browser(lab, "use_page.cjs", *arguments, browser=browser)["seen"]
