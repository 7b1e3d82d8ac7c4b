"""What the mod runs when a reading has reached a threshold in the config. If this fails, the turn continues."""

import json
import sys
import time

from claude_restarter import paths
from claude_restarter.claude.runtime import PRINT_ENTRYPOINT
from claude_restarter.monitor import adoption, claude_processes, control, discovery, readings
from claude_restarter.monitor.claude_processes import ClaudeProcess
from claude_restarter.monitor.reporter import send_usage_warning
from claude_restarter.policy import admission
from claude_restarter.policy.admission import RunningTurn
from claude_restarter.policy.observation import Quota
from claude_restarter.store import quota
from claude_restarter.store.config_file import ConfigFile
from claude_restarter.store.records import SessionRecord


def send_usage_warnings() -> None:
    """Send one notification for each window that has passed `usageWarningPercent`."""
    config, now = ConfigFile().config, time.time()
    for usage in readings.load_usage(now) if config.usage_warning_percent and _is_enabled() else ():
        for window in usage.windows:
            has_passed = window.resets_at > now and window.used_percent >= config.usage_warning_percent
            if has_passed and quota.claim_warning(usage.account, window.kind, window.resets_at):
                send_usage_warning(usage.account, window, config)


def admit_request() -> None:
    """Print the Unix time until which the turn may continue, or `null` to pause it. Its prompt times are on stdin."""
    config_dir, prompt_times = paths.get_config_dir_variable(), json.load(sys.stdin)
    process = claude_processes.wait_for_parent_process()
    deadline = _get_deadline(config_dir, process, prompt_times) if process and _is_enabled() else _get_recheck_time()
    print(json.dumps(deadline))


def _get_deadline(config_dir: str | None, process: ClaudeProcess, prompt_times: list[float]) -> float | None:
    """A turn is paused only if a monitor will resume it."""
    view = discovery.find_session_of_process(process, discovery.list_sessions().sessions)
    record, is_headless = view.record if view else None, process.entrypoint == PRINT_ENTRYPOINT
    if is_headless and not (record and _can_pause_headless(record)):
        return _get_recheck_time()
    typed_at, is_forced = (record.typed_at, record.is_forced) if record else (None, False)
    turn = RunningTurn([] if is_headless else prompt_times, typed_at, is_forced)
    windows = readings.load_windows(config_dir, process.conversation_id, time.time())
    deadline = admission.get_admission_deadline(turn, Quota(windows, ConfigFile().config.reserves), time.time())
    if deadline is not None:
        return deadline
    record = record if is_headless else adoption.adopt_process(config_dir, process)
    return None if record and control.send_command(record.id, control.ControlCommand.OBSERVE) else _get_recheck_time()


def _can_pause_headless(record: SessionRecord) -> bool:
    """Return whether it is a `run`, or a `claude -p` that has had a stop, and has a transcript to continue from."""
    is_run = record.instance is not None and record.instance.accepts_messages
    return record.conversation_id is not None and (is_run or bool(record.history))


def _get_recheck_time() -> float:
    return time.time() + admission.RECHECK_SECONDS


def _is_enabled() -> bool:
    return not (paths.is_disabled() or paths.is_uninstalled())


if __name__ == "__main__":
    {"warn": send_usage_warnings, "admit": admit_request}[sys.argv[1]]()
