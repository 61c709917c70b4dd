"""Run by `perftramp record` with -c: prints what decides how this interpreter is best recorded."""

import sys

# The current folder may have modules with the names of those below.
if sys.path[:1] == [""]:
    del sys.path[0]

import json  # noqa: E402
import sysconfig  # noqa: E402

flags = " ".join(sysconfig.get_config_var(name) or "" for name in ["CFLAGS", "PY_CORE_CFLAGS"])
facts = {
    "version": sys.version_info[:2],
    "frame_pointers": flags.rfind("-fno-omit-frame-pointer") > flags.rfind("-fomit-frame-pointer"),
}
sys.stdout.write("\n" + json.dumps(facts) + "\n")
