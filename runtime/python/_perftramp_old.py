"""Imported by perftramp.pth on a Python that is too old, in order to say so.

pip refuses to install the wheel there, but such a Python can still find it through its search path.
"""

import os
import sys

if any(os.environ.get(it, "0") != "0" for it in ["PYTHONPERFSUPPORT", "PYTHON_PERF_JIT_SUPPORT"]):
    # setup.py fills in the supported versions.
    sys.stderr.write(
        "perftramp: this is Python %d.%d; use {supported}. "
        "Continuing without Python function names.\n" % sys.version_info[:2]
    )
