"""Opens the command's outputs in Chromium."""

import json
import shutil

from .install import ROOT, need, provisioned


def run_in_browser(lab, script, *arguments):
    """Run one of the scripts in browser/, and return what it has seen."""
    need(shutil.which("chromium") and shutil.which("node"), "Chromium and Node.js")
    command = ["node", ROOT / "integration/browser" / script, shutil.which("chromium"), *arguments]
    result = lab.run(*command, env={"NODE_PATH": provisioned("node_modules")}).result
    assert result["problems"] == []
    return result


def use_page(lab, name, *steps):
    """Return what the page shows at first, and after each step. use_page.cjs describes both."""
    return run_in_browser(lab, "use_page.cjs", lab.folder / name, json.dumps(steps))["seen"]
