"""The dashboard under Textual's pilot, for a made-up night. `e2e/test_morning.py` runs it in tmux."""

import asyncio
import os

import pytest
from store.fixtures import load_texts, state_directory

from claude_restarter.cli import requests
from claude_restarter.cli.dashboard.app import DashboardApp
from claude_restarter.store import messages, quota, sessions
from support.night import create_night

__all__ = ["state_directory"]


@pytest.fixture
def night(state_directory):
    with create_night() as records:
        yield records


def run_dashboard(*steps, width=46):
    """Press each of `steps`, or call it and wait for a poll. Return the screen's text."""

    async def run_steps():
        app = DashboardApp()
        async with app.run_test(size=(width, 40)) as pilot:
            for step in steps:
                if callable(step):
                    step()
                    app.reload_if_changed()
                else:
                    await pilot.press(step)
                await pilot.pause()
                await app.workers.wait_for_complete()
            await pilot.pause()
            return "\n".join(strip.text for strip in app.screen._compositor.render_strips())

    return asyncio.run(run_steps())


@pytest.mark.parametrize("width", [46, 120])
def test_first_session_is_selected_and_everything_shows(night, monkeypatch, width):
    monkeypatch.setitem(os.environ, "NO_COLOR", "1")
    screen = run_dashboard(width=width)
    expected = "5-hour 100%", "weekly 56%", "▇", "› needs-user", "site c41d", "2. deploy it", "Do NOT merge", "q quit"
    assert [text for text in expected if text not in screen] == []


def test_changes_are_followed_and_selection_stays_with_its_session(night):
    def change_store():
        sessions.delete_records([night["shop"].id])
        messages.add_messages(night["api"].conversation_id, messages.create_messages(["[red]a new one"]))

    screen = run_dashboard("down", change_store)
    assert "2. [red]a new one" in screen and "› waiting   api" in screen


def test_no_key_reaches_neighbour_of_session_that_is_gone(night, monkeypatch):
    monkeypatch.setattr(requests, "run_now", pytest.fail)
    assert "select a session" in run_dashboard("down", lambda: sessions.delete_records([night["api"].id]), "n")


def test_tiny_terminal_is_drawn(night):
    assert run_dashboard(width=5).strip()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [("n", [("now", "3f2a")]), ("cy", [("cancel", "3f2a")]), ("cn", []), (["c", "enter"], []), (["c", "escape"], [])],
)
def test_now_and_confirmed_cancel_call_their_commands(night, monkeypatch, keys, expected):
    calls = []
    for name in ("now", "cancel"):
        monkeypatch.setattr(requests, f"run_{name}", lambda selector, name=name: calls.append((name, selector)) or "")
    run_dashboard("down", *keys)
    assert calls == expected


def test_message_is_queued_and_refused_one_is_offered_again(night):
    screen = run_dashboard("down", "t", *"exit", "enter", "t", *" qn", "enter")
    assert (load_texts(night["api"].conversation_id), "Queued for api" in screen) == (["/compact", "exit qn"], True)


def test_shift_arrows_change_order_of_rows_above(night):
    screen = run_dashboard("down", "down", "shift+up", "shift+up", "shift+up")
    assert [entry.label for entry in quota.load_order()] == ["site", "shop", "api"]
    assert "› 1.  waiting     site" in screen


def test_task_cannot_be_attached(night):
    assert "its task has not started" in " ".join(run_dashboard("down", "down", "enter").split())


def test_keys_do_nothing_without_sessions(state_directory):
    assert "No session is being watched" in run_dashboard(*"ncte", "enter", "shift+down")


def test_without_terminal_it_names_status(sandbox):
    assert "claude-restarter status" in sandbox.run_cli("dashboard", expected_exit_code=1).stderr
