"""Normal use deletes what has expired, even if no `claude` starts through the shell function."""

import os
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from store.fixtures import build_record, execute_sql

from claude_restarter import paths
from claude_restarter.launch import monitor as entry_points
from claude_restarter.monitor import loop, supervisor
from claude_restarter.monitor.backend import get_process_details
from claude_restarter.store import database, logs, quota, sessions
from claude_restarter.store.config_file import ConfigFile
from claude_restarter.store.records import PluginTarget
from claude_restarter.system.polling import Poller, PollSources

pytestmark = pytest.mark.usefixtures("state_directory")


def create_expired_log():
    logs.append_line("dead", "finished")
    os.utime(path := paths.get_log_directory() / "dead.log", (0, 0))
    return path


def test_plugin_monitor_prunes_at_its_start(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # This restores the directory, which the monitor changes.
    monkeypatch.setattr(supervisor, "run_watchdog", lambda *_: nullcontext())
    monkeypatch.setattr(loop, "SHUTDOWN_GRACE_SECONDS", 0)
    sessions.save_record(build_record(target=PluginTarget()))
    path = create_expired_log()
    entry_points.take_over_session("3f2a")
    assert not path.exists()


def test_idle_monitor_wakes_to_prune_once_a_day(monkeypatch):
    clock, path = SimpleNamespace(now=time.time()), create_expired_log()

    def skip_to_deadline(poller, sources, interval_seconds):
        clock.now = sources.deadline
        return set()

    monkeypatch.setattr(loop, "time", SimpleNamespace(time=lambda: clock.now))
    monkeypatch.setattr(Poller, "wait_for_change", skip_to_deadline)
    record, started_at = build_record(pending_resume=None), clock.now
    monitor = loop.Monitor(record, None, ConfigFile())
    backend = SimpleNamespace(
        process_details=get_process_details(record),
        is_finished=lambda state: clock.now > started_at,
        show_status=lambda context: float("inf"),
        get_poll_sources=lambda context: PollSources(),
        handle_poll=lambda *_: False,
        observe_session=lambda context: None,
    )
    monitor.run_loop(backend)
    monitor.close(None)
    assert clock.now == started_at + loop.PRUNE_INTERVAL_SECONDS
    assert not path.exists()


def test_readings_expire_without_a_new_one():
    for age_seconds in (quota.RETENTION_SECONDS + 60, 60):
        execute_sql("INSERT INTO readings VALUES (?, ?, '{}', 0, '{}')", str(age_seconds), time.time() - age_seconds)
    supervisor.prune_store()
    with database.open_transaction() as connection:
        assert connection.execute("SELECT conversation_id FROM readings").fetchall() == [("60",)]
