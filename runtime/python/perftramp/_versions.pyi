# setup.py generates this module from the table of versions in cpython-layout.
from typing import Tuple

SUPPORTED: str
FIRST_WITH_BUILTIN_MAP: Tuple[int, int]
FIRST_WITH_BUILTIN_JITDUMP: Tuple[int, int]
