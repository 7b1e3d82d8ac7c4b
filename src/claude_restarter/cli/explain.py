"""`explain`: show how a screen is parsed, and what the policy would do with it."""

import json
import sys
import time
from contextlib import suppress
from copy import replace
from datetime import datetime, tzinfo
from typing import BinaryIO

import click

from claude_restarter import paths
from claude_restarter.claude.keyboard import Key
from claude_restarter.claude.layouts import parse_screen
from claude_restarter.claude.screen import Focus, Screen
from claude_restarter.claude.tracking import Conversation, TurnTracker
from claude_restarter.cli.parsing import convert_to_timestamp
from claude_restarter.cli.selection import (
    choose_session,
    complete_session,
    find_session,
    load_sessions,
    print_warning,
    select_project_sessions,
)
from claude_restarter.config import Config
from claude_restarter.errors import NO_TMUX_ON_WINDOWS, RestarterError
from claude_restarter.formatting import convert_to_utf8, escape_unprintable, format_iso_time
from claude_restarter.monitor import peers
from claude_restarter.monitor.texts import format_status_reason
from claude_restarter.policy.decision import preview_action
from claude_restarter.policy.observation import Observation, ServiceState, SharedState
from claude_restarter.policy.reasons import PENDING_STATES, Reason
from claude_restarter.policy.state import Action, PasteText, PolicyState, PressKey
from claude_restarter.store.config_file import ConfigFile, PatternMatcher
from claude_restarter.system.console import get_local_zone

if sys.platform != "win32":
    from claude_restarter.backends.pane import PaneObserver

MAX_SCREEN_BYTES = 1 << 20
_FOCUS_DESCRIPTIONS = {
    Focus.INPUT: "the input box",
    Focus.SHELL_MODE: "the input box in shell mode",
    Focus.AGENTS: "the list of agents",
    Focus.OTHER_INPUT: "a box or list that does not write to the conversation",
    Focus.LIMIT_MENU: "the limit menu",
    Focus.USAGE_PANEL: "the status or usage panel",
    Focus.SUMMARY_CHOICE: "the choice to resume from a summary",
    Focus.PERMISSION: "a permission prompt or a question",
    Focus.UNKNOWN: "a dialog, an editor or a view that is not recognised",
}
_KEY_DESCRIPTIONS = {
    Key.CLOSE_DIALOG: "close the dialog with one Esc",
    Key.LEAVE_AGENTS: "return to the conversation with one Esc",
    Key.STASH: "stash the draft",
    Key.JUMP_TO_BOTTOM: "scroll to the bottom",
    Key.STOP_COUNTDOWN: "stop Claude Code's own countdown",
    Key.STOP_COUNTDOWN_UNDER_DRAFT: "stop Claude Code's own countdown",
    Key.CLOSE_LIST: "close the list of completions",
    Key.SUBMIT: "press Enter on the message",
}


@click.command("explain")
@click.argument("file", metavar="[FILE|-]", type=click.File("rb"), required=False)
@click.option("--json", "as_json", is_flag=True, help="Print the reading as JSON.")
@click.option("--at", metavar="TIME", help="When the screen was captured, in ISO 8601. Default: now.")
@click.option(
    "--session", "selector", metavar="ID", shell_complete=complete_session,
    help="The watched pane to read, where there are several.",
)  # fmt: skip
def explain_screen(file: BinaryIO | None, as_json: bool, at: str | None, selector: str | None) -> None:
    """Show how a screen is parsed, and the next action. Types nothing.

    Without a file, it reads a watched pane. Attach the output to a bug report: it holds no text from the screen.

    \b
    Example:
      tmux capture-pane -p -e | claude-restarter explain -
    """
    zone, config = get_local_zone(), ConfigFile().config
    now = _parse_capture_time(at, zone) if at else time.time()
    matcher = PatternMatcher(config.custom_patterns, print_warning)
    state, observation = _observe_file(file, now, matcher) if file else _observe_pane(selector, config, matcher)
    service_state = ServiceState.DISABLED if paths.is_disabled() else ServiceState.ENABLED
    observation = replace(observation, shared=replace(observation.shared, service_state=service_state))
    fields = _build_fields(*preview_action(state, observation, now, config), observation)
    if as_json:
        click.echo(json.dumps(fields, indent=2))
        return
    for name, value in fields.items():
        text = ("yes" if value else "no") if isinstance(value, bool) else value or "none"
        click.echo(escape_unprintable(f"{name.replace('_', ' ').capitalize():<12}{text}"))


def _observe_file(file: BinaryIO, now: float, matcher: PatternMatcher) -> tuple[PolicyState, Observation]:
    if len(data := file.read(MAX_SCREEN_BYTES + 1)) > MAX_SCREEN_BYTES:
        raise RestarterError(f"could not read {file.name}: it is larger than 1 MB, so it is not one screen")
    screen = parse_screen(convert_to_utf8(data).decode("utf-8-sig", "replace"))
    if screen == Screen():
        click.echo("This has no input box or dialog. Give a whole screen: tmux capture-pane -p -e", err=True)
    return PolicyState(), Observation(
        TurnTracker().take_snapshot(screen, Conversation(), now, get_local_zone(), matcher)
    )


def _observe_pane(selector: str | None, config: Config, matcher: PatternMatcher) -> tuple[PolicyState, Observation]:
    if sys.platform != "win32":
        views = [view for view in load_sessions(selector) if view.pane]
        message = "no pane is being watched; give a captured screen as a file, or - for standard input"
        hint = "name one with --session"
        candidates = select_project_sessions(views) or views
        view = find_session(selector, views) if selector else choose_session(candidates, message, hint=hint)
        assert view.record and view.pane
        report = PaneObserver(view.record, view.pane).observe_pane(config, matcher)
        instance = replace(peers.build_instance(view.record), pending_resume=None)
        shared = SharedState(instance=instance, peers=peers.find_peers(view.record, report.conversation.transcript))
        state = PolicyState(pending_resume=view.pending_resume, limit_count=view.record.limit_count)
        return state, replace(report.observation, shared=shared)
    raise RestarterError(f"give a captured screen as a file: {NO_TMUX_ON_WINDOWS}")


def _build_fields(state: PolicyState, step: Action | Reason, observation: Observation) -> dict[str, object]:
    snapshot, zone, due_at = observation.snapshot, get_local_zone(), state.status.due_at
    stop, screen = state.pending_resume and state.pending_resume.stop, snapshot.screen or Screen()
    return {
        "stop": stop and stop.kind.value,
        "banner": stop and stop.cause.label,
        "resets_at": format_iso_time(stop.resets_at, zone) if stop and stop.resets_at is not None else None,
        "last_turn": snapshot.turn.name.lower().replace("_", " "),
        "on_screen": _FOCUS_DESCRIPTIONS[screen.focus],
        "draft": bool(screen.box.text),
        "own_wait": snapshot.auto_continue.name.lower(),
        "resumes_at": None if due_at is None else format_iso_time(due_at, zone),
        "action": _describe_step(state, step),
    }


def _describe_step(state: PolicyState, step: Action | Reason) -> str:
    status = state.status
    reason = format_status_reason(status, state.pending_resume, state.limit_count)
    match step:
        case PasteText():
            text = "enter the message, read it back, and press Enter"
        case PressKey(key):
            text = f"{_KEY_DESCRIPTIONS.get(key, 'erase the unsent message')}, and observe again"
        case Reason():
            text = (
                f"hold: {format_status_reason(replace(status, reason=step), state.pending_resume, state.limit_count)}"
            )
        case _ if status.state in PENDING_STATES:
            text = "observe again"
        case _:
            return f"nothing ({': '.join(filter(None, (status.state, reason)))})"
    return text if status.due_at is None else f"wait ({reason}); then {text}"


def _parse_capture_time(text: str, zone: tzinfo | None) -> float:
    with suppress(ValueError):
        if 1971 < (value := datetime.fromisoformat(text)).year < 9000:
            return convert_to_timestamp(value, zone)
    raise click.BadParameter(f"{text!r} is not a time like 2027-01-31T08:15:00+01:00", param_hint="--at")
