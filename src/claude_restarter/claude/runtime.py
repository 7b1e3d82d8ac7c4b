"""Facts about a running Claude Code: its entry point, its version and its permission mode."""

import re

from msgspec import Struct

PANEL_ENTRYPOINTS = ("claude-vscode", "claude-desktop", "claude-desktop-3p")  # "-3p": a third-party provider.
INTERACTIVE_ENTRYPOINTS = ("cli", *PANEL_ENTRYPOINTS)
PRINT_ENTRYPOINT = "sdk-cli"

MIN_MOD_VERSION = (2, 1, 287)  # Loads the `modules` of a plugin.
MIN_DENIALS_VERSION = (2, 1, 361)  # Records the deny rules of a slash command or skill, which 2.1.287 does not.
PLUGIN_NAME = "restarter"  # Claude Code refuses a name that starts with "claude-".


class ObservedMode(Struct, frozen=True):
    """The permission mode in the footer. The transcript records a Shift+Tab change only with the next prompt."""

    name: str
    at: float  # The Unix time when the footer first named this mode, or 0 if the mode was inferred.


def is_version_at_least(version: str | None, minimum: tuple[int, int, int]) -> bool:
    """Return whether `version` contains a version number that is `minimum` or later."""
    match = re.search(r"(\d+)\.(\d+)\.(\d+)", version or "")
    return match is not None and tuple(map(int, match.groups())) >= minimum
