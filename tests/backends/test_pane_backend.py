"""A key that a slow commit has separated from its capture is sent only if the screen is still the same."""

import os
from types import SimpleNamespace

import pytest
from store.fixtures import build_record, state_directory  # noqa: F401

from claude_restarter.backends import pane
from claude_restarter.claude.keyboard import Key
from claude_restarter.config import Config
from claude_restarter.monitor.backend import ActionResult
from claude_restarter.monitor.reporter import Reporter
from claude_restarter.policy.state import PolicyState, PressKey
from claude_restarter.system import processes
from claude_restarter.tmux import PaneTarget
from claude_restarter.tmux.pane import PaneCapture
from support.screens import build_capture

TARGET = PaneTarget("tmux", "/nowhere/tmux", 1, "%0", "/dev/pts/9", is_private=True)
INPUT_BOX = build_capture("❯ go")


@pytest.mark.usefixtures("state_directory")
@pytest.mark.parametrize(
    ("second_capture", "is_foreground", "expected_keys"),
    [(INPUT_BOX, True, ["\r"]), ("Do you want to proceed?\n❯ 1. Yes", True, []), (INPUT_BOX, False, [])],
    ids=["unchanged", "dialog", "suspended"],
)
def test_stale_capture_is_taken_again_before_key(monkeypatch, second_capture, is_foreground, expected_keys):
    record, sent_keys = build_record(pid=os.getpid(), target=TARGET), []
    texts, foreground_flags = iter([INPUT_BOX, second_capture]), iter([True, is_foreground])
    monkeypatch.setattr(pane, "MAX_CAPTURE_AGE_SECONDS", -1)
    monkeypatch.setattr(
        processes, "read_terminal_statuses", lambda _: {1: processes.TerminalStatus(TARGET.tty, next(foreground_flags))}
    )
    observer = pane.PaneObserver(record, TARGET)
    observer.pane.capture_pane = lambda: PaneCapture(next(texts), (0, 0), 24, 80, True, "claude", False, "")
    observer.pane.send_keys = sent_keys.append
    backend = pane.PaneBackend(record, observer, Reporter(record.id), None)
    backend.observe_session(SimpleNamespace(state=PolicyState(), config=Config(), matcher=lambda _: False))
    result = backend.execute_action(PressKey(Key.SUBMIT), Config())
    assert (sent_keys, result is ActionResult.EXECUTED) == (expected_keys, bool(expected_keys))
