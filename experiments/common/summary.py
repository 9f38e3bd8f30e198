"""Wording that the commands' summary lines share."""


def format_count(count: int, noun: str) -> str:
    """Returns `count` with the singular or the plural of `noun`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
