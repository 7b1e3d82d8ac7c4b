"""`attach` and `resume`: return to a session whose terminal, or whose process, is gone."""

import os
import shlex
import sys
import time

import click

from claude_restarter import paths
from claude_restarter.claude.arguments import FIRST_RUN_OPTIONS, Arguments, Option
from claude_restarter.cli import selection
from claude_restarter.cli.parsing import ClaudeFlagsCommand, TextCommand
from claude_restarter.cli.progress import collect_with_progress
from claude_restarter.cli.selection import choose_session, find_session, format_table, load_sessions, session_argument
from claude_restarter.errors import EXIT_USAGE, NO_TMUX_ON_WINDOWS, RestarterError
from claude_restarter.formatting import escape_unprintable, format_short_time
from claude_restarter.monitor import control
from claude_restarter.monitor.texts import format_reason, format_summary
from claude_restarter.monitor.views import SessionView, build_view
from claude_restarter.policy.reasons import SessionState
from claude_restarter.policy.state import get_first_task_status
from claude_restarter.store import quota, sessions
from claude_restarter.system import processes
from claude_restarter.system.commands import SUPPORTS_TMUX
from claude_restarter.system.console import get_local_zone
from claude_restarter.tmux import PaneTarget
lazy from claude_restarter.launch.recovery import RecoveryPlan, plan_recovery, recover_session, recover_sessions

if sys.platform != "win32":
    lazy from claude_restarter.launch.attach import attach_pane


@click.command("attach", cls=TextCommand)
@session_argument
def attach_session(selector: str | None) -> None:
    r"""Reconnect to a session whose terminal was closed.

    Ctrl+\ detaches again.
    """
    view = _choose_pane_session(selector) if SUPPORTS_TMUX else None
    pane = validate_attach_target(view)
    assert view
    if not _is_interactive():
        raise RestarterError("could not attach: this is not a terminal")
    if sys.platform != "win32":
        attach_pane(view.id, pane)


def validate_attach_target(view: SessionView | None) -> PaneTarget:
    """Return the pane of `view`. Raise `RestarterError` if this terminal cannot show it."""
    if view is None or not SUPPORTS_TMUX:
        raise RestarterError(f"could not attach: {NO_TMUX_ON_WINDOWS}")
    if view.pane is None or view.is_over:
        job_id = view.record and view.record.plugin and view.record.plugin.job_id
        problem = "its task has not started" if view.is_task else "it is not running in tmux"
        problem += f"; `claude attach {job_id}` shows it" if job_id else ""
        raise RestarterError(f"could not attach to {view.id}: {problem}\n{format_table([view])}")
    if view.pane.is_private and view.pane.server_pid in processes.list_ancestors(os.getpid()):
        raise RestarterError(f"could not attach to {view.id}: this is running inside it")
    return view.pane


@click.command("resume", cls=ClaudeFlagsCommand, short_help="Reopen a session after a crash or a reboot.")
@session_argument
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@click.option("--all", "select_all", is_flag=True, help="Every interrupted session, detached. Needs no terminal.")
@click.pass_obj
def resume_session(flags: list[str], /, selector: str | None, yes: bool, select_all: bool) -> None:
    """Reopen a session that a crash or a reboot interrupted, or a run that you ended with Ctrl+C.

    It gets its own flags again. Any after -- are added, or replace one with the same name.
    """
    if select_all and (selector or flags):
        raise click.UsageError("--all takes neither an ID nor flags")
    views = load_sessions(selector, sessions.ALL_SESSIONS)
    interrupted = [view for view in views if view.state is SessionState.INTERRUPTED]
    if select_all:
        return _resume_detached(interrupted, yes)
    if selector:
        view = find_session(selector, views, interrupted.__contains__)
    else:
        view = choose_session(interrupted, "no session was interrupted", not yes, hint="name one, or use --all")
    if view not in interrupted:
        raise RestarterError(f"could not resume {view.id}: it was not interrupted ({view.state})")
    return _resume_in_terminal(view, flags, yes)


def _choose_pane_session(selector: str | None) -> SessionView:
    views = load_sessions(selector)
    running = [view for view in views if view.can_attach]
    if selector:
        return find_session(selector, views, running.__contains__)
    message = f"no session runs in tmux, so there is none to attach to{selection.format_resume_hint(views)}"
    return choose_session(list(filter(selection.is_detached, running)) or running, message)


def _resume_detached(views: list[SessionView], is_confirmed: bool) -> None:
    if not views:
        click.echo("No session was interrupted.")
        return
    if not is_confirmed:
        click.echo(format_table(views), err=True)
        click.confirm("Resume them all?", default=True, abort=True, err=True)
    # Of several sessions with one conversation, the one that started last is reopened.
    views = list({view.id if view.is_task else view.conversation_id or view.id: view for view in views}.values())
    order = quota.load_order()
    views = sorted(views, key=lambda view: quota.find_rank(order, view.id, view.conversation_id))
    problems = collect_with_progress(recover_sessions(views), len(views), "Resuming")
    for view, problem in zip(views, problems, strict=True):
        success = f"{view.name or view.id} was reopened in {paths.abbreviate_path(view.cwd or '')}"
        is_attachable = view.record and not (view.record.headless or view.record.plugin or view.record.task)
        hint = f"; claude-restarter attach {view.id} shows it" if is_attachable else ""
        click.echo(escape_unprintable(problem or success + hint), err=bool(problem))
    if failure_count := sum(map(bool, problems)):
        raise RestarterError(f"{failure_count} of {len(views)} could not be reopened")


def _resume_in_terminal(view: SessionView, flags: list[str], is_confirmed: bool) -> None:
    record = view.record
    assert record
    if record.plugin and record.plugin.job_id:
        sessions.save_record(record)  # Or an `uninstall` since the interruption would end the new monitor.
        control.start_monitor(record.id)
        click.echo(f"{record.id} is watched again, and continues in the background.")
        return
    if record.restart.program and not (record.headless or record.task or _is_interactive()):
        raise RestarterError(
            f"could not resume {record.id}: it is interactive, and this is not a terminal; --all needs none"
        )
    overrides = _parse_overrides(flags, view.is_headless)
    for line in _describe_plan(view, plan_recovery(view, overrides)):
        click.echo(escape_unprintable(line), err=True)
    if not is_confirmed:
        click.confirm("Resume it?", default=True, abort=True, err=True)
    recover_session(view, plan_recovery(view, overrides))  # The session may have changed during the prompt.
    click.echo(f"Task {record.id} is scheduled again; `claude-restarter status` shows it.")


def _parse_overrides(flags: list[str], is_headless: bool) -> list[Option]:
    arguments = Arguments(flags)
    changes_conversation = arguments.has_option(*FIRST_RUN_OPTIONS, "--no-session-persistence", "--input-format")
    becomes_headless = not is_headless and arguments.has_option("--print")
    if arguments.operands or changes_conversation or becomes_headless or not arguments.is_conversation():
        raise RestarterError(
            "after -- come only Claude Code's flags, and none that chooses another conversation", EXIT_USAGE
        )
    return arguments.options


def _describe_plan(view: SessionView, plan: RecoveryPlan) -> list[str]:
    now, record = time.time(), plan.record
    if record.task:
        status = get_first_task_status(record.task.message, now)
        next_step = format_summary(build_view(record, 0, status), now, get_local_zone())
    elif record.pending_resume is None:
        next_step = "continue with its queue" if view.queued_count else "its last turn did finish, so nothing is sent"
    elif (stop := record.pending_resume.stop).resets_at and stop.resets_at > now:
        reset_time = format_short_time(stop.resets_at, now, get_local_zone())
        next_step = f"wait for the {stop.cause.label} to reset ({reset_time}), and continue"
    else:
        next_step = "continue"
    lines = [
        f"Session       {record.id} ({'headless' if record.headless else 'interactive'}): {format_reason(view)}",
        f"Directory     {paths.abbreviate_path(record.cwd)}",
        f"Conversation  {record.conversation_id}",
        f"Flags         {shlex.join([*record.restart.flags, *record.restart.turn_flags]) or 'none'}",
        f"Next          {next_step}",
    ]
    if plan.lost_flags:
        lines.append(f"Not kept      {', '.join(plan.lost_flags)}: text that may be private is never stored")
    return lines


def _is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()
