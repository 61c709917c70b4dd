from typing import List, Optional

from typing_extensions import TypedDict

class Status(TypedDict):
    active: bool
    reason: Optional[str]
    backend: Optional[str]
    mode: Optional[str]
    mode_reason: Optional[str]
    lines: bool
    names: int
    nodes: int
    copies: int
    flat_mb: int
    map: Optional[str]
    dump: Optional[str]
    images: List[str]
    problems: List[str]
