"""`dashboard`."""

import sys

import click

from claude_restarter.cli.dashboard.app import DashboardApp
from claude_restarter.errors import RestarterError


@click.command("dashboard")
def show_dashboard() -> None:
    """Watch and control every session, full screen."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise RestarterError("the dashboard needs a terminal; use `claude-restarter status`")
    DashboardApp().run()
