"""Markdown tables, printed a row at a time."""

from typing import Optional


def heading(caption: str, *columns: str) -> None:
    print(f"\n{caption}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells: Optional[str]) -> None:
    print("|", " | ".join(cell or "" for cell in cells), "|", flush=True)


def mark_if_missed(text: str, is_met: bool) -> str:
    """Return the figure `text`, in bold and labelled if it misses its target."""
    return text if is_met else f"**{text}** (missed)"


def increase(cost: int, off: int, hook: Optional[int] = None, most: Optional[float] = None) -> str:
    """Format how much `cost` exceeds `off`, and the cost with a pass-through `hook` if given.
    `most` is the target for the last of these."""
    own = cost / (hook or off) - 1
    text = f"{cost / off - 1:+.1%}" + (f" ({own:+.1%})" if hook else "")
    return mark_if_missed(text, most is None or own <= most)
