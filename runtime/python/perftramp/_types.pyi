from types import CodeType
from typing import List, Optional

from typing_extensions import Protocol, TypedDict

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

class Provider(Protocol):
    def activate(self, backend: str, mode: Optional[str], lines: Optional[bool]) -> None: ...
    def restore(self, backend: str, earlier: Status) -> None: ...
    def deactivate(self) -> None: ...
    def is_active(self) -> bool: ...
    def status(self) -> Status: ...
    def precompile(self, codes: List[CodeType]) -> int: ...
