"""The progress bar of a command that handles many sessions."""

import sys
from collections.abc import Iterable

lazy from rich.console import Console
lazy from rich.progress import BarColumn, MofNCompleteColumn, Progress


def collect_with_progress[Item](items: Iterable[Item], total: int, description: str) -> list[Item]:
    """Return `items`, while a terminal on standard error shows how many of `total` are done.

    `items` may fork, so the bar has no thread, and leaves the standard streams alone.
    """
    if not (total and sys.stderr.isatty()):
        return list(items)
    with Progress(
        description, BarColumn(), MofNCompleteColumn(),
        console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False,
    ) as progress:  # fmt: skip
        return list(progress.track(items, total))
