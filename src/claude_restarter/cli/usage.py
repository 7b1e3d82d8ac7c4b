"""`usage` and `reserve`."""

import json
import re
import shutil
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from copy import replace
from pathlib import Path

import click
lazy from rich.cells import cell_len

from claude_restarter import paths
from claude_restarter.claude.usage import DEFAULT_PROVIDER, WindowKind
from claude_restarter.config import MAX_RESERVE_PERCENT, RESERVE_KEYS
from claude_restarter.errors import RestarterError
from claude_restarter.formatting import (
    DAY_SECONDS,
    HOUR_SECONDS,
    escape_unprintable,
    format_age,
    format_duration,
    format_iso_time,
    format_short_time,
)
from claude_restarter.monitor import readings
from claude_restarter.monitor.control import ControlCommand, broadcast_command
from claude_restarter.monitor.readings import AccountUsage
from claude_restarter.policy.forecast import Share, WindowUsage, merge_shares
from claude_restarter.store import archive, sessions
from claude_restarter.store.config_file import ConfigFile
from claude_restarter.store.database import StoreError
from claude_restarter.system import files
from claude_restarter.system.console import get_local_zone

BAR_WIDTH = 20
MAX_NAMED_SHARES = 2
IN_USE_SECONDS = 5 * HOUR_SECONDS  # An account with no later reading is not worth a warning beside the others.
_FIELD_BOUNDARY = re.compile(r"(?<=\S)(?=  +[^\s█░\d]| · )|(?<=,)(?= )")


@click.command("usage", short_help="Show how much of the quota is used.")
@click.option("--json", "as_json", is_flag=True, help="Print it as JSON.")
@click.option("--short", is_flag=True, help="Print one line, for a prompt or a tmux status bar.")
def show_usage(as_json: bool, short: bool) -> None:
    """Show each window's use, its reset, a forecast, and which sessions have used it."""
    if as_json and short:
        raise click.UsageError("--json and --short do not go together")
    now = time.time()
    usages = readings.load_usage(now) if short else _merge_shares(readings.load_usage(now, DAY_SECONDS), now)
    if as_json:
        reason = None if usages else _explain_no_account()
        click.echo(
            json.dumps({"accounts": [_build_json_object(each, now) for each in usages], "reason": reason}, indent=2)
        )
    elif short:
        click.echo(format_short_usage(usages, now) or "no usage figures")
    else:
        reserves = ConfigFile().config.reserves
        blocks = ["\n".join(map(escape_unprintable, _format_account(each, usages, reserves, now))) for each in usages]
        click.echo("\n\n".join(blocks) or explain_missing_figures(usages))


def _merge_shares(usages: list[AccountUsage], now: float) -> list[AccountUsage]:
    """Count the conversations that a session had before each /clear as that session's."""
    stored_sessions = []
    with suppress(StoreError):  # `status` reports a damaged record.
        if any(len(usage.shares) > 1 for usage in usages):
            stored_sessions += sessions.load_sessions(sessions.RECENT_SESSIONS)[0]
            stored_sessions += archive.load_sessions(now - DAY_SECONDS)
    # A conversation that was reopened counts toward its latest session.
    records = sorted((each.record for each in stored_sessions), key=lambda record: record.started_at)
    session_ids = {conversation_id: record.id for record in records for conversation_id in record.conversation_ids}
    return [replace(usage, shares=merge_shares(usage.shares, session_ids)) for usage in usages]


def _parse_percent(ctx: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    try:
        percent = None if text is None else float(text.removesuffix("%"))
    except ValueError:
        percent = -1
    if percent is not None and not 0 <= percent <= MAX_RESERVE_PERCENT:
        raise click.BadParameter(f"it must be a percentage from 0 to {MAX_RESERVE_PERCENT}, got {text!r}")
    return percent


@click.command("reserve", short_help="Keep part of the quota for yourself.")
@click.option("--weekly", metavar="PERCENT", callback=_parse_percent, help="Of the weekly window; 0 for none.")
@click.option("--five-hour", metavar="PERCENT", callback=_parse_percent, help="Of the 5-hour window; 0 for none.")
@click.option("--clear", is_flag=True, help="End both reserves.")
def set_reserve(weekly: float | None, five_hour: float | None, clear: bool) -> None:
    """Show or set the part of each window that unattended work leaves to you.

    \b
    Examples:
      claude-restarter reserve --weekly 20
      claude-restarter reserve --clear
    """
    percents = {WindowKind.SEVEN_DAY: weekly, WindowKind.FIVE_HOUR: five_hour}
    changes = {kind: percent for kind, percent in percents.items() if percent is not None}
    if clear and changes:
        raise click.UsageError("give a percentage or --clear, not both")
    config_file = ConfigFile()
    for kind, percent in (dict.fromkeys(percents, 0.0) if clear else changes).items():
        files.set_json_key(config_file.path, RESERVE_KEYS[kind], _to_json_number(percent) or None)
    if config_file.reload_if_changed():
        broadcast_command(ControlCommand.RELOAD)
    if config_file.is_malformed:
        raise RestarterError(config_file.problems[0])
    for problem in config_file.problems:
        click.echo(f"claude-restarter: {escape_unprintable(problem)}", err=True)
    reserves, now = config_file.config.reserves, time.time()
    click.echo(f"Reserved for you: {_format_reserves(reserves)}." if reserves else "No reserve is set.")
    if warning := format_reserve_warning(reserves, readings.load_usage(now)):
        click.echo(warning)


def list_status_lines(reserves: Mapping[str, float]) -> list[str]:
    """Return what `status` says of the quota."""
    now = time.time()
    try:
        usages = readings.load_usage(now)
    except RestarterError as error:
        return [f"Usage: {error}"]
    parts = format_short_usage(usages, now), reserves and f"reserved: {_format_reserves(reserves)}"
    line = " · ".join(part for part in parts if isinstance(part, str) and part)
    return list(filter(None, [line and f"Usage: {line}", format_reserve_warning(reserves, usages)]))


def format_short_usage(usages: list[AccountUsage], now: float) -> str:
    """Return the percentages of every account that has any, on one line."""
    current = [(usage, windows) for usage in usages if (windows := list_current_windows(usage, now))]
    return " | ".join(
        f"{get_account_label(usage, usages)}: " * (len(current) > 1)
        + " · ".join(f"{window.kind.label} {format_percent(window.used_percent)}" for window in windows)
        for usage, windows in current
    )


def format_reserve_warning(reserves: Mapping[str, float], usages: list[AccountUsage]) -> str | None:
    """Return the sentence that says where the reserve cannot be enforced; None if it can be, or there is none."""
    unmetered = [usage for usage in usages if not usage.windows]
    if len(unmetered) < len(usages):
        unmetered = [usage for usage in unmetered if usage.last_reading.at > time.time() - IN_USE_SECONDS]
    if not reserves:
        return None
    if paths.is_disabled():
        return "The reserve can't be enforced while claude-restarter is disabled."
    if not usages or not paths.has_plugin(paths.get_config_dir_variable()):
        return f"The reserve can't be enforced: {_explain_no_account()}."
    if unmetered:
        label = f" for {get_account_label(unmetered[0], usages)}" * (len(usages) > 1)
        return escape_unprintable(f"The reserve can't be enforced{label}: {_explain_no_windows(unmetered[0])}.")
    return None


def _format_account(
    usage: AccountUsage, usages: list[AccountUsage], reserves: Mapping[str, float], now: float
) -> list[str]:
    header = [get_account_label(usage, usages)] if len(usages) > 1 else []
    if not usage.windows:
        return [*header, explain_missing_figures([usage])]
    rows = [_format_window(window, reserves.get(window.kind), now) for window in usage.windows]
    width = max(len(start) for start, _ in rows)
    footer = f"as of {format_age(now - max(window.observed_at for window in usage.windows))}"
    footer += f" · this window: {_format_shares(usage.shares)}" if usage.shares else ""
    lines = [*header, *(f"{start:{width}}  {notes}".rstrip() for start, notes in rows), footer]
    return [part for line in lines for part in _wrap_line(line)] if sys.stdout.isatty() else lines


def _wrap_line(line: str) -> list[str]:
    """Split `line` between its fields, so that it fits the terminal."""
    width, parts = shutil.get_terminal_size().columns, list[str]()
    for field in _FIELD_BOUNDARY.split(line):
        if parts and cell_len(parts[-1] + field) <= width:
            parts[-1] += field
        else:
            parts.append(f"  {field.lstrip(' ·')}" if parts else field)
    return parts


def _format_window(window: WindowUsage, reserve_percent: float | None, now: float) -> tuple[str, str]:
    """Return the figures of `window`, and the notes that follow them."""
    if window.resets_at <= now:
        reset_time = format_short_time(window.resets_at, now, get_local_zone())
        return f"{window.kind.label}  reset {reset_time}; no reading since", _format_reserve(reserve_percent)
    bar = ("█" * round(min(window.used_percent, 100) * BAR_WIDTH / 100)).ljust(BAR_WIDTH, "░")
    reset, *notes = list_window_details(window, reserve_percent, now)
    return f"{window.kind.label}  {bar} {format_percent(window.used_percent):>4}  {reset}", " · ".join(notes)


def list_window_details(window: WindowUsage, reserve_percent: float | None, now: float) -> list[str]:
    """Return when the current `window` resets and, where they apply, its forecast and its reserve."""
    zone = get_local_zone()
    remaining = f" (in {format_duration(window.resets_at - now)})" * (window.resets_at - now < DAY_SECONDS)
    details = [f"resets {format_short_time(window.resets_at, now, zone)}{remaining}"]
    if window.exhausted_at is not None and window.used_percent < 100:
        details.append(f"full at {format_short_time(window.exhausted_at, now, zone)} at this rate")
    return [*details, _format_reserve(reserve_percent)] if reserve_percent else details


def explain_missing_figures(usages: list[AccountUsage]) -> str:
    """Return why none of `usages` has a current window."""
    if any(usage.windows for usage in usages):
        return "No usage figures: there has been no reading since the windows reset."
    return f"No usage figures: {_explain_no_windows(usages[0]) if usages else _explain_no_account()}."


def _format_reserve(percent: float | None) -> str:
    return f"{percent:g}% reserved" if percent else ""


def _format_shares(shares: list[Share]) -> str:
    named = shares if len(shares) <= MAX_NAMED_SHARES + 1 else shares[:MAX_NAMED_SHARES]
    parts = [f"{_get_session_label(share, named)} {share.percent:.0f}%" for share in named]
    if others := shares[len(named) :]:
        parts.append(f"{len(others)} others {sum(share.percent for share in others):.0f}%")
    return ", ".join(parts)


def _format_reserves(reserves: Mapping[str, float]) -> str:
    return " and ".join(f"{percent:g}% of the {WindowKind(kind).label} window" for kind, percent in reserves.items())


def format_percent(percent: float) -> str:
    """Return `percent` rounded down, so that 100% means full."""
    return f"{int(percent)}%"


def _get_session_label(share: Share, shares: list[Share]) -> str:
    """Return the session's name or its directory's, with an ID if `shares` repeat that."""
    label, *others = (each.reading.name or Path(each.reading.cwd).name or each.reading.cwd for each in (share, *shares))
    return f"{label} ({share.session_id or share.reading.conversation_id[:4]})" if others.count(label) > 1 else label


def get_account_label(usage: AccountUsage, usages: list[AccountUsage]) -> str:
    """Return the config directory, with whatever tells the account from the others in it."""
    account = usage.account
    siblings = [each.account for each in usages if each.account.config_directory == account.config_directory]
    provider = account.provider if len({each.provider for each in siblings}) > 1 else None
    account_id = account.id and f"account {account.id[:8]}" if len({each.id for each in siblings}) > 1 else None
    return escape_unprintable(
        ", ".join(filter(None, [paths.abbreviate_path(account.config_directory), provider, account_id]))
    )


def _explain_no_account() -> str:
    if not paths.has_plugin(paths.get_config_dir_variable()):
        return "there is no plugin, which reports the readings; run claude-restarter install"
    return "there is no reading, as no turn has run yet with the plugin loaded (Claude Code 2.1.287 or later)"


def _explain_no_windows(usage: AccountUsage) -> str:
    if usage.last_reading.uses_api_key:
        return "Claude Code uses an API key, which has no usage windows"
    if not usage.last_reading.cost_usd:
        return "no turn has had a response yet"
    if usage.account.provider != DEFAULT_PROVIDER:
        return f"the gateway or provider {usage.account.provider} reports none"
    return "the responses have none, as with an API key"


def list_current_windows(usage: AccountUsage, now: float) -> list[WindowUsage]:
    """Return the windows of `usage` that have not reset by the Unix time `now`."""
    return [window for window in usage.windows if window.resets_at > now]


def _build_json_object(usage: AccountUsage, now: float) -> dict[str, object]:
    zone = get_local_zone()
    return {
        "config_directory": usage.account.config_directory,
        "provider": usage.account.provider,
        "account_id": usage.account.id,
        "reason": None if usage.windows else _explain_no_windows(usage),
        "windows": [
            {
                "kind": window.kind.value,
                "used_percent": _to_json_number(window.used_percent),
                "resets_at": format_iso_time(window.resets_at, zone),
                "observed_at": format_iso_time(window.observed_at, zone),
                "exhausted_at": window.exhausted_at and format_iso_time(window.exhausted_at, zone),
            }
            for window in list_current_windows(usage, now)
        ],
        "sessions": [
            {
                "conversation_id": share.reading.conversation_id,
                "name": share.reading.name,
                "cwd": share.reading.cwd,
                "cost_usd": round(share.cost_usd, 6),
                "share_percent": round(share.percent, 1),
            }
            for share in usage.shares
        ],
    }


def _to_json_number(value: float) -> float:
    return int(value) if value == int(value) else value
