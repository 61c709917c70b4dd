"""Prints, as JSON, the facts that decide how `perftramp record` records this interpreter."""

import sys

# This is run with -c, so modules in the current folder could shadow the imports below.
if sys.path[:1] == [""]:
    del sys.path[0]

import json  # noqa: E402
import sysconfig  # noqa: E402

flags = " ".join(sysconfig.get_config_var(name) or "" for name in ["CFLAGS", "PY_CORE_CFLAGS"])
facts = {
    "version": sys.version_info[:3],
    "is_free_threaded": "t" in getattr(sys, "abiflags", ""),
    "frame_pointers": flags.rfind("-fno-omit-frame-pointer") > flags.rfind("-fomit-frame-pointer"),
}
sys.stdout.write("\n" + json.dumps(facts) + "\n")
