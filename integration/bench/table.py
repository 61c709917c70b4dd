"""Markdown tables, printed a row at a time."""

from typing import Optional


def heading(caption: str, *columns: str) -> None:
    print(f"\n{caption}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells: Optional[str]) -> None:
    print("|", " | ".join(cell or "" for cell in cells), "|", flush=True)


def increase(cost: int, off: int, hook: Optional[int] = None) -> str:
    """Format how much `cost` exceeds `off`, and the cost with a pass-through `hook` if given."""
    return f"{cost / off - 1:+.1%}" + (f" ({cost / hook - 1:+.1%})" if hook else "")
