"""List sessions for a command, and find the session or the queue that the user means."""

import os
import re
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from copy import replace
from functools import cache
from pathlib import Path

import click

from claude_restarter import paths
from claude_restarter.cli.summaries import summarize_sessions
from claude_restarter.errors import RestarterError
from claude_restarter.formatting import escape_unprintable
from claude_restarter.monitor import discovery
from claude_restarter.monitor.adoption import adopt_by_pid, build_process_view
from claude_restarter.monitor.views import SessionView
from claude_restarter.policy.reasons import Reason, SessionState
from claude_restarter.policy.state import Status
from claude_restarter.store.records import SessionRecord
from claude_restarter.store.sessions import ALL_SESSIONS, RECENT_SESSIONS, SessionQuery, build_selector_query
from claude_restarter.system import processes
from claude_restarter.system.git import Checkout, find_checkout

START_TIMEOUT_SECONDS = 8  # A session that is starting knows its conversation within this time.
APPEAR_TIMEOUT_SECONDS = 2  # As after `run … &`.


def load_sessions(selector: str | None = None, query: SessionQuery = RECENT_SESSIONS) -> list[SessionView]:
    """Return the sessions for `query`, or the recent ones and any that `selector` may denote. Print store problems."""
    return load_session_list(selector, query).sessions


def load_session_list(selector: str | None, query: SessionQuery) -> discovery.SessionList:
    """Like `load_sessions`, with the sessions that have expired."""
    result = discovery.list_sessions(build_selector_query(selector) if selector else query)
    for problem in result.problems:
        print_warning(problem)
    return result


def list_unmonitored_views(views: list[SessionView]) -> list[SessionView]:
    """Return a view for each running Claude Code that none of `views` has."""
    config_dir = paths.get_config_dir_variable()
    processes = [] if paths.is_uninstalled() else discovery.find_unmonitored_processes(config_dir, views)
    result, used_ids = [], {view.id for view in views}
    for process in processes:  # An earlier session of its conversation can have the ID that it would prefer.
        view = build_process_view(config_dir, process)
        result.append(replace(view, id=f"{view.id}-{process.pid}") if view.id in used_ids else view)
        used_ids.add(view.id)
    return result


def ensure_record(view: SessionView) -> SessionRecord | None:
    """Return the record of `view`. A Claude Code that has no monitor gets one, so that others can see its state."""
    if view.record or view.pid is None:
        return view.record
    return adopt_by_pid(paths.get_config_dir_variable(), view.pid)


@cache
def print_warning(text: str) -> None:
    """Print `text` on standard error, once."""
    click.echo(f"claude-restarter: {escape_unprintable(text)}", err=True)


def format_table(views: list[SessionView]) -> str:
    """Return `views` as a table with one line for each, for a pipe or an error message."""
    rows = [("SESSION", "NAME", "PROJECT", "STATE", "NEXT")]
    for each in summarize_sessions(views):
        history = " · ".join(filter(None, [*each.events, each.next_step]))
        rows.append((each.view.id, each.view.name or "", each.directory, each.view.state.value, history))
    has_names = any(view.name for view in views)
    cells = [[escape_unprintable(cell) for cell in (row if has_names else (row[0], *row[2:]))] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in cells)


def is_current(view: SessionView) -> bool:
    """Return whether `view` is running, and has not been superseded by another instance of its conversation."""
    return not view.is_over and view.status.reason is not Reason.SUPERSEDED


def find_session(
    selector: str, views: list[SessionView], is_preferred: Callable[[SessionView], object] = is_current
) -> SessionView:
    """Return the one of `views` with the ID, name or directory `selector`. Among several, `is_preferred` decides."""
    key = selector.rstrip(f"/{os.sep}").casefold()
    predicates: list[Callable[[SessionView], object]] = [
        lambda view: view.id == selector,
        lambda view: view.name == selector,
        lambda view: is_in_directory(view, os.path.expanduser(selector)),
        lambda view: key in (os.path.basename(view.cwd or "").casefold(), (view.name or "/").casefold()),
        lambda view: view.id.startswith(selector),
    ]
    matches = next((found for predicate in predicates if selector and (found := list(filter(predicate, views)))), [])
    matches = list(filter(is_preferred, matches)) or matches
    if not matches:
        raise RestarterError(f"could not find a session {selector!r}; `claude-restarter status` lists them")
    if len(matches) > 1:
        raise RestarterError(f"could not tell which session {selector!r} means; use an ID\n{format_table(matches)}")
    return matches[0]


def choose_session(
    candidates: list[SessionView], empty_message: str, may_prompt: bool = True, hint: str = "name one"
) -> SessionView:
    """Return the only one of `candidates` or, on a terminal and if `may_prompt`, the user's choice."""
    if not candidates:
        raise RestarterError(empty_message)
    if len(candidates) == 1:
        return candidates[0]
    if not (may_prompt and sys.stdin.isatty()):
        raise RestarterError(f"there are several sessions; {hint}\n{format_table(candidates)}")
    click.echo(format_table(candidates))
    return find_session(click.prompt("Session", type=click.Choice([view.id for view in candidates])), candidates)


def select_project_sessions(views: list[SessionView]) -> list[SessionView]:
    """Return those of `views` that are nearest to the working directory, of all that belong to its project."""
    directory = Path(os.path.realpath("."))
    checkout = find_checkout(directory)
    distances = {cwd: _get_distance(cwd, directory, checkout) for cwd in {view.cwd for view in views} if cwd}
    nearest = min(filter(None, distances.values()), default=None)
    return [view for view in views if nearest and view.cwd and distances[view.cwd] == nearest]


def is_in_directory(view: SessionView, directory: str) -> bool:
    """Return whether `directory` is the working directory of `view`."""
    with suppress(OSError, ValueError):
        return view.cwd is not None and os.path.samefile(view.cwd, directory)
    return False


def is_detached(view: SessionView) -> bool:
    """Return whether no terminal shows the server of `view`. tmux marks its socket executable while one does."""
    with suppress(OSError):
        return view.pane is not None and not os.stat(view.pane.socket_path).st_mode & stat.S_IXUSR
    return True


def format_resume_hint(views: list[SessionView]) -> str:
    """Return the clause for an error message that points to `status`, if any of `views` is interrupted."""
    is_any_interrupted = any(view.state is SessionState.INTERRUPTED for view in views)
    return "; `claude-restarter status` shows how to reopen one that was interrupted" * is_any_interrupted


def complete_session(ctx: click.Context, parameter: click.Parameter, prefix: str) -> list[str]:
    """Return the IDs, names and directory names that start with `prefix`, for shell completion."""
    views = discovery.list_sessions().sessions
    names = dict.fromkeys(name for view in views for name in (view.id, view.name, os.path.basename(view.cwd or "")))
    matches = [name for name in names if name and name.startswith(prefix) and name == escape_unprintable(name)]
    is_bash = os.environ.get("_CLAUDE_RESTARTER_COMPLETE") == "bash_complete"  # click's script there quotes nothing.
    return [name for name in matches if not is_bash or re.fullmatch(r"[\w.@%+=,-]+", name)]


def _get_distance(session_directory: str, directory: Path, checkout: Checkout | None) -> tuple[int, int] | None:
    """Return a sort key for how near `session_directory` is to `directory`, or None if it is another project's."""
    path = Path(os.path.realpath(session_directory))
    other = find_checkout(path)
    # The home directory and those above it contain every project, and so are not one.
    is_parent = path in directory.parents and not Path(os.path.realpath(Path.home())).is_relative_to(path)
    depth = len(directory.parts) - len(path.parts) if path == directory or is_parent else None
    if checkout and other == checkout:
        return (1, 0) if depth is None else (0, depth)
    if checkout and other:
        return (2, 0) if other.repository == checkout.repository else None
    return None if depth is None else (3, depth)


def _reject_empty_selector(ctx: click.Context, parameter: click.Parameter, selector: str | None) -> str | None:
    if selector == "":  # An unset variable in a script must not select the default session.
        raise click.BadParameter("it is empty")
    return selector


session_argument = click.argument(
    "selector", metavar="[ID]", required=False, callback=_reject_empty_selector, shell_complete=complete_session
)


def wait_for_target(selector: str | None) -> SessionView:
    """Return the session to queue for, after adopting it or waiting for it to start if necessary."""
    deadline = time.time() + APPEAR_TIMEOUT_SECONDS
    while not selector and time.time() < deadline and _may_be_starting_here():
        time.sleep(0.1)
    view = _find_target(selector)
    session_id, deadline = view.id, (view.record.started_at if view.record else 0) + START_TIMEOUT_SECONDS
    if view.record is None and (record := ensure_record(view)):
        session_id, deadline = record.id, time.time() + START_TIMEOUT_SECONDS
    while not _knows_conversation(view) and time.time() < deadline:
        time.sleep(0.2)
        view = _find_target(session_id)
    return view


def _knows_conversation(view: SessionView) -> bool:
    return bool(view.record and view.conversation_id and (view.record.instance or view.is_task))


def _may_be_starting_here() -> bool:
    is_running = any(not view.is_over for view in select_project_sessions(load_sessions()))
    return not is_running and processes.has_new_process(os.getcwd(), START_TIMEOUT_SECONDS)


def _find_target(selector: str | None, query: SessionQuery = RECENT_SESSIONS) -> SessionView:
    views = load_sessions(selector, query)
    views += list_unmonitored_views(views)
    if selector:
        return find_session(selector, views)
    views = [view for view in views if view.status.reason is not Reason.SUPERSEDED]
    project_views = select_project_sessions(views)
    if not project_views and query is RECENT_SESSIONS:
        return _find_target(None, ALL_SESSIONS)
    open_views = [view for view in views if view.state is not SessionState.ENDED]
    # A run that has ended here is no reason to send its follow-up to another project.
    if project_views and not select_project_sessions(open_views):
        problem = "the work in this directory has ended; name another session with -s"
        raise RestarterError(f"nothing was queued: {problem}\n{format_table(views)}")
    return choose_queue_session(None, open_views, "nothing was queued: no session is being watched")


def choose_queue_session(selector: str | None, views: list[SessionView], empty_message: str) -> SessionView:
    """Return the one of `views` that `selector` names or, without one, that belongs to this project."""
    if selector:
        return find_session(selector, views)
    candidates = select_project_sessions(views)
    if views and not candidates and find_checkout(Path(os.path.realpath("."))):
        problem = "this git repository has no such session; name one with -s"
        raise RestarterError(f"nothing was changed: {problem}\n{format_table(views)}")
    candidates = candidates or views
    running = [view for view in candidates if not view.is_over] if len({view.cwd for view in candidates}) == 1 else []
    return choose_session(running or candidates, empty_message, may_prompt=False, hint="name one with -s or --session")


def list_queue_views(selector: str | None) -> list[SessionView]:
    """Return one view for each conversation that has a queue, open or not, and any other that `selector` may name."""
    views = load_sessions(selector)
    open_views = {view.conversation_id: view for view in views if view.state is not SessionState.ENDED}
    status = Status(SessionState.INTERRUPTED, Reason.NOT_OPEN)
    queue_views = [
        open_views.get(each) or SessionView(id=each, status=status, conversation_id=each, queued_count=count)
        for each, count in discovery.load_queues().items()
    ]
    return queue_views + [view for view in views if selector and view not in queue_views]
