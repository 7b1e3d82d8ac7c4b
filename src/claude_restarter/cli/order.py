"""`order`."""

from collections.abc import Sequence

import click

from claude_restarter import paths
from claude_restarter.cli import selection
from claude_restarter.cli.parsing import TextCommand
from claude_restarter.errors import EXIT_USAGE, RestarterError
from claude_restarter.formatting import escape_unprintable
from claude_restarter.monitor import claude_processes
from claude_restarter.monitor.control import ControlCommand, broadcast_command
from claude_restarter.monitor.views import SessionView
from claude_restarter.store import quota
from claude_restarter.store.quota import OrderEntry


@click.command("order", cls=TextCommand, short_help="Set the order in which sessions resume after a reset.")
@click.argument("selectors", metavar="[ID]...", nargs=-1, shell_complete=selection.complete_session)
@click.option("--clear", is_flag=True, help="End the order, so that sessions resume together.")
def set_order(selectors: tuple[str, ...], clear: bool) -> None:
    """Show or set the order in which sessions resume after a reset. Name each by its ID, name or directory.

    The next resumes when the previous one has finished its work and its queue, needs you, or exits. Sessions that are
    not named go last, together.

    \b
    Examples:
      claude-restarter order billing api
      claude-restarter order --clear
    """
    if selectors and clear:
        raise click.UsageError("give sessions or --clear, not both")
    if selectors or clear:
        save_session_order(selectors)
    order, views = quota.load_order(), _list_open_views(None)
    lines = [f"  {rank}. {_describe_entry(entry, views)}" for rank, entry in enumerate(order, 1)]
    lines = ["After a reset, sessions resume in this order:", *lines, "  then all others, together"] if order else []
    lines += map(_describe_countdown, _list_unstoppable_countdowns(views, order))
    click.echo("\n".join(map(escape_unprintable, lines)) or "No order is set: after a reset, sessions resume together.")


def save_session_order(selectors: Sequence[str]) -> str:
    """Make the sessions `selectors` the order. Return the warning for each whose countdown can bypass it."""
    quota.save_order(order := _build_order(selectors))
    broadcast_command(ControlCommand.OBSERVE)
    return "\n".join(map(_describe_countdown, _list_unstoppable_countdowns(_list_open_views(None), order)))


def _build_order(selectors: Sequence[str]) -> list[OrderEntry]:
    views = [selection.find_session(selector, _list_open_views(selector)) for selector in selectors]
    if duplicates := [
        each for index, each in enumerate(selectors) if views[index].id in [view.id for view in views[:index]]
    ]:
        raise RestarterError(
            f"the order was not changed: {duplicates[0]!r} names a session for the second time", EXIT_USAGE
        )
    entries = []
    for view in views:
        if (record := selection.ensure_record(view)) is None:
            raise RestarterError(f"the order was not changed: {view.id} is not watched; see `claude-restarter status`")
        is_ambiguous = not view.name and sum(each.cwd == view.cwd for each in views) > 1
        entries.append(OrderEntry(record.id, record.conversation_id, record.id if is_ambiguous else view.label))
    return entries


def _list_open_views(selector: str | None) -> list[SessionView]:
    views = selection.load_sessions(selector)
    return [view for view in (*views, *selection.list_unmonitored_views(views)) if view.is_orderable]


def _describe_entry(entry: OrderEntry, views: list[SessionView]) -> str:
    matches = [view for view in views if entry.matches(view.id, view.conversation_id)]
    view = next(filter(selection.is_current, matches), matches[0] if matches else None)
    return f"{entry.label} ({view.id}, {view.state})" if view else f"{entry.label} (not open)"


def _list_unstoppable_countdowns(views: list[SessionView], order: list[OrderEntry]) -> list[SessionView]:
    """Return those of `views` that may have to wait, and are in a terminal outside tmux."""
    running = claude_processes.list_open_processes(paths.get_current_claude_directory())
    terminal_pids = {each.pid for each in running if each.entrypoint == "cli" and not (each.job_id or each.is_in_tmux)}
    terminals = [view for view in views if view.pid in terminal_pids and not (view.pane or view.is_over)]
    return [view for view in terminals if quota.find_rank(order, view.id, view.conversation_id) > 0]


def _describe_countdown(view: SessionView) -> str:
    return (
        f"{view.name or view.id} runs outside tmux, where Claude Code's own countdown can't be stopped and may bypass"
        " the order; turn off autoContinueAtUsageLimit in its settings to prevent that."
    )
