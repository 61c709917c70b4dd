"""Builds the result of `status()` when the native library is not in use."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Optional

    from ._types import Status


def empty_status(reason: "Optional[str]") -> "Status":
    return {
        "active": reason is None,
        "reason": reason,
        "backend": None,
        "mode": None,
        "mode_reason": None,
        "lines": False,
        "names": 0,
        "nodes": 0,
        "copies": 0,
        "flat_mb": 0,
        "map": None,
        "dump": None,
        "images": [],
        "problems": [],
    }
