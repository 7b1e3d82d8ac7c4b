"""`status`."""

import gc
import json
import sys
import time
from contextlib import suppress

import click

from claude_restarter import paths
from claude_restarter.cli import rendering, summaries
from claude_restarter.cli.parsing import TextCommand
from claude_restarter.cli.selection import find_session, format_table, list_unmonitored_views, session_argument
from claude_restarter.cli.summaries import LogLine
from claude_restarter.cli.usage import list_status_lines
from claude_restarter.formatting import DAY_SECONDS, escape_unprintable
from claude_restarter.monitor import discovery
from claude_restarter.monitor.views import SessionView, build_view
from claude_restarter.policy.reasons import SessionState
from claude_restarter.store import archive, logs, sessions
from claude_restarter.store.config_file import ConfigFile
from claude_restarter.store.database import StoreError

LOG_LINE_COUNT = 8
SESSION_LOG_LINE_COUNT = 30
FOLLOW_INTERVAL_SECONDS = 0.5


@click.command("status", cls=TextCommand, short_help="Show what each session is waiting for.")
@session_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing the logs as they grow.")
@click.option("--json", "as_json", is_flag=True, help="Print the sessions as JSON, without the logs.")
@click.option("--all", "show_all", is_flag=True, help="Include every ended session, not only the last 50.")
def show_status(selector: str | None, follow: bool, as_json: bool, show_all: bool) -> None:
    """Show each session and the end of the logs, or one session with its own log."""
    if follow and as_json:
        raise click.UsageError("--follow and --json do not go together")
    follower = logs.LogFollower() if follow else None
    gc.disable()  # With --all it would traverse the growing list of sessions many times.
    query = sessions.ALL_SESSIONS if show_all else sessions.RECENT_SESSIONS
    result = discovery.list_sessions(sessions.build_selector_query(selector) if selector else query)
    views, config_file = result.sessions + list_unmonitored_views(result.sessions), ConfigFile()
    problems = [*config_file.problems, *result.problems]
    views, older_ids = ([find_session(selector, views)], set()) if selector else (views, _list_older_ids(result))
    if as_json:
        content = {"sessions": list(map(summaries.build_status_object, views))}
        details = {"disabled": paths.is_disabled(), "problems": problems}
        print(json.dumps(content | details | ({"older": len(older_ids)} if older_ids else {}), indent=2), flush=True)
        return
    exited = [] if selector else _list_exited_views(views)
    notes = [] if selector else [*list_status_lines(config_file.config.reserves), *_list_omissions(views, older_ids)]
    if exited:
        notes.append(
            f"The last day has {len(exited)} exited session{'s' * (len(exited) > 1)}; see `claude-restarter report`."
        )
    if paths.is_disabled():
        notes.append("claude-restarter is disabled; `claude-restarter enable` turns it back on.")
    _print_sessions(summaries.sort_sessions(views), notes + [f"Problem: {problem}" for problem in problems])
    if log_lines := _read_log(views, older_ids, views[0].id if selector else None):
        _print_lines(["", f"From the logs in {paths.abbreviate_path(paths.get_log_directory())}:"])
        _print_log(summaries.parse_log_lines(log_lines, [*exited, *views]))
    gc.enable()
    if follower:
        _follow_logs(follower, views[0].id if selector else None)


def _list_older_ids(result: discovery.SessionList) -> set[str]:
    with suppress(StoreError):  # It is among the problems.
        loaded_ids = result.unreadable_ids | {view.id for view in (*result.sessions, *result.expired)}
        return sessions.list_session_ids() - loaded_ids
    return set()


def _list_exited_views(views: list[SessionView]) -> list[SessionView]:
    with suppress(StoreError):
        open_ids = {view.conversation_id for view in views}
        records = (each.record for each in archive.load_sessions(time.time() - DAY_SECONDS))
        return [build_view(record, 0) for record in records if record.conversation_id not in open_ids]
    return []


def _list_omissions(views: list[SessionView], older_ids: set[str]) -> list[str]:
    lines = []
    if older_ids:
        lines.append(f"{len(older_ids)} older sessions are left out; `claude-restarter status --all` has them.")
    with suppress(StoreError):
        open_ids = {view.conversation_id for view in views if view.state is not SessionState.ENDED}
        if discovery.load_queues().keys() - open_ids:
            lines.append("Messages are queued for a conversation that is not open; see `claude-restarter then --list`.")
    return lines


def _read_log(views: list[SessionView], older_ids: set[str], session_id: str | None) -> list[str]:
    if session_id:
        return logs.read_session_lines(session_id, SESSION_LOG_LINE_COUNT)
    excluded_ids = older_ids.union([view.id for view in views if view.is_over][: -2 * sessions.RECENT_COUNT])
    return logs.read_last_lines(LOG_LINE_COUNT, excluded_ids)


def _follow_logs(follower: logs.LogFollower, session_id: str | None) -> None:
    with suppress(KeyboardInterrupt):
        while True:
            time.sleep(FOLLOW_INTERVAL_SECONDS)
            if lines := [each for each in follower.read_new_lines() if session_id in (None, logs.split_line(each)[1])]:
                _print_log(summaries.parse_log_lines(lines, discovery.list_sessions().sessions))


def _print_sessions(views: list[SessionView], notes: list[str]) -> None:
    """A pipe gets one line for each session."""
    if views and sys.stdout.isatty():
        console = rendering.create_console()
        console.print(rendering.render_sessions(summaries.summarize_sessions(views), console.width))
        _print_lines(["", *notes] if notes else [])
    else:
        print(format_table(views) if views else "No session is being watched.", flush=True)
        _print_lines(notes)


def _print_log(lines: list[LogLine]) -> None:
    if sys.stdout.isatty():
        rendering.create_console().print(rendering.render_log(lines))
    else:
        _print_lines([f"{line.time} {line.label} {line.text}" for line in lines])


def _print_lines(lines: list[str]) -> None:
    for line in lines:
        if sys.stdout.isatty():
            rendering.create_console().print(rendering.render_text(line))
        else:
            print(escape_unprintable(line), flush=True)
