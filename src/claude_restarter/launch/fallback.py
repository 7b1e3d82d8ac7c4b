"""The two ways out of the launcher's minimal interpreter: plain Claude Code, or the whole package."""

import os
import sys
import time
lazy import site
lazy from typing import NoReturn

from claude_restarter.system.commands import Command, exec_command, is_foreground_job
lazy from claude_restarter.claude.arguments import Arguments

BROKEN_MESSAGE = "claude-restarter: is broken, so this session is not watched; install it again"
WARNING_SECONDS = 3
YIELD_SECONDS = 0.005  # Or our imports would compete with the process that becomes Claude Code.


def exec_unmonitored(command: Command, cause: str) -> NoReturn:
    """Print `cause`, and replace this process with `command`."""
    print(f"claude-restarter: {cause}, so this session is not watched", file=sys.stderr, flush=True)
    if is_foreground_job() and os.isatty(2) and not Arguments(command.arguments).has_option("--print"):
        time.sleep(WARNING_SECONDS)  # Claude Code's screen is about to cover the warning.
    exec_command(command)


def load_site_packages() -> None:
    """Make our dependencies importable. The shell function starts Python with -S."""
    time.sleep(YIELD_SECONDS)
    if sys.flags.no_site:
        site.main()
