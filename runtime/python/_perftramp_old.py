"""Imported by perftramp.pth before Python 3.6, where pip refuses the wheel but a path can lead."""

import os
import sys

if any(os.environ.get(it, "0") != "0" for it in ["PYTHONPERFSUPPORT", "PYTHON_PERF_JIT_SUPPORT"]):
    sys.stderr.write(
        "perftramp: this is Python %d.%d; use CPython 3.6-3.11. Running on without Python names.\n"
        % sys.version_info[:2]
    )
