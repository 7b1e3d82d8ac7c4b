"""Recorded and synthetic pane captures."""

import csv
import re
import textwrap
from datetime import UTC
from pathlib import Path

from claude_restarter.claude.layouts import parse_screen
from claude_restarter.claude.tracking import Conversation, TurnTracker

SCREENS_DIRECTORY = Path(__file__).parents[1] / "screens"


def read_table(name):
    return list(
        csv.DictReader((SCREENS_DIRECTORY / name).read_text().splitlines(), delimiter="\t", quoting=csv.QUOTE_NONE)
    )


def read_capture(name):
    return (SCREENS_DIRECTORY / f"{name.removesuffix('.ansi')}.ansi").read_text()


def build_banner_capture(text, width=94):
    """Return a recorded capture whose banner is replaced by `text`, wrapped at `width` columns."""
    wrapped = "\n     ".join(textwrap.wrap(text, width, break_on_hyphens=False))
    return re.sub(r"You've hit your [^\x1b\n]*", lambda _: wrapped, read_capture("classic-limit-prompt"))


def build_capture(*conversation, box="", footer="? for shortcuts"):
    return "\n".join([*conversation, "", "─" * 60, f"❯ {box}", "─" * 60, f"  {footer}"])


def take_snapshot(capture, now=0, zone=UTC, conversation=None, matches_custom=lambda _: False, tracker=None):
    tracker = tracker or TurnTracker()
    return tracker.take_snapshot(parse_screen(capture), conversation or Conversation(), now, zone, matches_custom)
