"""A session's log and notifications."""

import time
import traceback
from collections.abc import Callable
from copy import replace
from pathlib import Path

from claude_restarter import paths
from claude_restarter.claude.usage import Account
from claude_restarter.config import Config
from claude_restarter.formatting import escape_unprintable, format_iso_time, format_short_time
from claude_restarter.monitor import texts
from claude_restarter.monitor.texts import NOTIFICATION_TITLES
from claude_restarter.monitor.views import SessionView
from claude_restarter.policy.forecast import WindowUsage
from claude_restarter.policy.reasons import Event, SessionState
from claude_restarter.policy.state import Report
from claude_restarter.store import logs
from claude_restarter.system.console import get_local_zone
from claude_restarter.system.desktop import Notifier

_UNLOGGED_STATES = (SessionState.WORKING, SessionState.RESUMING)


class Reporter:
    """Writes the log of `session_id`, and sends its notifications. `echo`, if set, receives each log line too."""

    def __init__(self, session_id: str) -> None:
        self._session_id = session_id
        self.echo: Callable[[str], None] | None = None
        self._warnings: set[str] = set()
        self.notifier = Notifier(self.log_warning_once)

    def log_line(self, text: str) -> None:
        """Append `text` to the log."""
        logs.append_line(self._session_id, text)
        if self.echo:
            self.echo(escape_unprintable(text))

    def log_warning_once(self, text: str) -> None:
        """Append `text` to the log, unless this process has logged it before."""
        if text not in self._warnings:
            self._warnings.add(text)
            self.log_line(text)

    def log_exception(self, error: Exception) -> None:
        """Log the type and location of `error`. Its message is omitted, because it can quote the conversation."""
        frames = reversed(traceback.extract_tb(error.__traceback__)[-4:])
        locations = (f"{'/'.join(Path(each.filename).parts[-2:])}:{each.lineno} in {each.name}" for each in frames)
        self.log_warning_once(f"a fault in claude-restarter: {type(error).__name__} at {', from '.join(locations)}")

    def log_decision(self, previous_view: SessionView, view: SessionView, reports: tuple[Report, ...]) -> None:
        """Log `reports`, and the status in `view` if it has changed and is worth a line."""
        for report in reports:
            if report.log_event:
                self.log_line(texts.format_report(view, report))
        has_changed = view.status != previous_view.status or texts.format_reason(view) != texts.format_reason(
            previous_view
        )
        is_routine = view.state in _UNLOGGED_STATES or (view.state is SessionState.WATCHING and not view.status.reason)
        if has_changed and not is_routine:
            self.log_line(f"{view.state}: {texts.format_summary(view, time.time(), get_local_zone())}")

    def send_notifications(self, view: SessionView, reports: tuple[Report, ...], config: Config) -> None:
        """Notify of each event in `reports`. A run that has finished and ended shows once on the desktop."""
        for report in reports:
            if report.event is Event.FINISHED and reports[-1].event is Event.ENDED:
                self._send_notification(view, report.event, "", replace(config, notifications=False))
            elif report.event:
                self._send_notification(view, report.event, texts.format_report(view, report), config)

    def _send_notification(self, view: SessionView, event: Event, text: str, config: Config) -> None:
        now, zone, directory = time.time(), get_local_zone(), paths.abbreviate_path(view.cwd or "")
        label = f"{view.name} ({directory})" if view.name else directory
        body = escape_unprintable(f"{label}: {text or texts.format_next_step(view, now, zone)}")
        payload = {"event": event.value, "message": body, "time": format_iso_time(now, zone)}
        title = NOTIFICATION_TITLES[event]
        self.notifier.send_notification(title, body, payload | texts.build_json_object(view, zone), config)


def send_usage_warning(account: Account, window: WindowUsage, config: Config) -> None:
    """Notify that `window` has passed `usageWarningPercent`. That concerns an account, so there is no session."""
    now, zone, notifier = time.time(), get_local_zone(), Notifier(lambda _: None)
    figures = f"{int(window.used_percent)}% of the {window.kind.label} window is used"
    directory, reset_time = (
        paths.abbreviate_path(account.config_directory),
        format_short_time(window.resets_at, now, zone),
    )
    body = escape_unprintable(f"{directory}: {figures} · resets {reset_time}")
    payload = {
        "event": Event.USAGE_WARNING.value,
        "message": body,
        "time": format_iso_time(now, zone),
        "config_directory": account.config_directory,
        "kind": window.kind.value,
        "used_percent": window.used_percent,
        "resets_at": format_iso_time(window.resets_at, zone),
    }
    notifier.send_notification(NOTIFICATION_TITLES[Event.USAGE_WARNING], body, payload, config)
    notifier.flush()
