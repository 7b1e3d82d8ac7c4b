"""Confirmation, rate limits and redelivery of keys."""

from copy import replace

import pytest

from claude_restarter.claude.keyboard import Key, parse_key_bindings
from claude_restarter.claude.screen import Focus, InputBox, Screen, StashState
from claude_restarter.claude.turn import LastTurn
from claude_restarter.config import Config
from claude_restarter.policy import keystrokes
from claude_restarter.policy.observation import (
    Request,
)
from claude_restarter.policy.reasons import Event, LogEvent, Reason, RequestResult
from claude_restarter.policy.state import (
    PasteText,
)
from support.model import DRAFT, Model

MINUTE = 60
HOUR = 3600


@pytest.mark.parametrize("key", [Key.CLOSE_DIALOG, Key.STASH, Key.SUBMIT])
def test_unbound_key_blocks_until_it_is_bound(model, key):
    model.observation_fields["key_bindings"] = {
        other: keys for other, keys in parse_key_bindings({}).items() if other is not key
    }
    model.add_stop(has_menu=True)
    model.type_text(DRAFT)
    model.run_for(2 * HOUR)
    assert (model.status.reason, key in model.actions, LogEvent.SENT in model.log_events) == (
        Reason.KEY_UNBOUND,
        False,
        False,
    )
    model.observation_fields.clear()
    model.run_for(60)
    assert (len(model.accepted), model.text) == (1, DRAFT)


@pytest.mark.parametrize("processed_count", range(5))
def test_unconfirmed_key_is_not_repeated(processed_count):
    model = Model()
    model.add_stop(resets_in=1, has_menu=True)
    model.type_text(DRAFT)
    model.update_screen(is_scrolled_up=True)
    while len(model.action_log) < processed_count:
        model.run_for(0.1)
    model.start_hang()
    for _ in range(5):
        model.run_for(200)
        model.is_foreground = False
        model.run_step()
        model.is_foreground = True
        model.jump_clock(61)
        model.run_step(Request.NOW)
    assert (len(model.buffered_actions), model.status.reason) == (
        1,
        Reason.NOT_SENT if processed_count == 4 else Reason.KEY_UNCONFIRMED,
    )
    model.end_hang()
    model.run_for(60)
    assert (len(model.submit_times), len(model.action_log), model.text, model.events[-1]) == (
        1,
        5,
        DRAFT,
        Event.FINISHED,
    )


def test_enter_read_as_newline_is_not_repeated(model):
    model.add_stop()
    model.run_until(PasteText)
    model.start_hang()
    model.run_until(Key.SUBMIT)
    model.type_text("\n")
    model.run_for(HOUR)
    assert (model.actions.count(Key.SUBMIT), model.status.reason) == (1, Reason.NOT_SENT)


def test_keys_are_rate_limited_and_escapes_more_strictly(model):
    model.add_stop(resets_in=1)
    model.update_screen(focus=Focus.USAGE_PANEL)
    model.run_until(Key.CLOSE_DIALOG)
    model.update_screen(focus=Focus.LIMIT_MENU)
    model.run_for(10, poll_seconds=0.01)
    first, second, paste, enter = (timestamp for timestamp, _ in model.action_log)
    assert (second - first, paste - second, enter - paste) == pytest.approx((1, 0.3, 0.3), abs=0.02)


@pytest.mark.parametrize("delivered_count", range(5))
def test_each_undelivered_key_is_retried(model, delivered_count):
    model.add_stop(resets_in=1, has_menu=True)
    model.type_text(DRAFT)
    model.update_screen(is_scrolled_up=model.is_recorded)
    while len(model.action_log) < delivered_count - (not model.is_recorded):
        model.run_for(0.1)
    model.undelivered_key_count = 1
    model.run_for(10 * MINUTE)
    assert (model.accepted, model.text, model.undelivered_key_count) == ([Config().retry_message], DRAFT, 0)
    assert model.events == [Event.WAITING, Event.RESUMED, Event.FINISHED]


def test_undelivered_enter_of_follow_up_is_retried(model):
    model.queue_messages("deploy")
    model.run_until(PasteText)
    model.undelivered_key_count = 1
    model.run_for(MINUTE)
    assert (model.accepted, model.actions[1:]) == (["deploy"], [Key.SUBMIT])


def test_undelivered_keys_back_off_and_notify_and_now_retries_immediately(model):
    model.add_stop(resets_in=1)
    model.undelivered_key_count = 1000
    model.run_for(HOUR)
    assert 1000 - model.undelivered_key_count < 70
    assert (model.status.reason, model.events) == (Reason.INPUT_NOT_DELIVERED, [Event.WAITING, Event.NEEDS_USER])
    model.undelivered_key_count = 0
    model.run_step(Request.NOW)
    model.run_for(2)
    assert len(model.accepted) == 1


def test_cancel_after_undelivered_enter_erases_message(model):
    model.add_stop(resets_in=1)
    model.run_until(PasteText)
    model.undelivered_key_count = 1
    model.run_until(Key.SUBMIT)
    model.run_step(Request.CANCEL)
    model.run_for(HOUR)
    assert (model.request_results, model.submit_times, model.text) == ([RequestResult.ACCEPTED], [], "")


@pytest.mark.parametrize(
    ("focus", "box", "text", "is_shown"),
    [
        (Focus.INPUT, InputBox("go on"), "go on", True),
        (Focus.SHELL_MODE, InputBox("go on"), "go on", False),
        (Focus.INPUT, InputBox(), "👍", False),
        (Focus.INPUT, InputBox("on", rows_above=1), "go on", True),
        (Focus.INPUT, InputBox("on"), "go on", False),
    ],
)
def test_is_text_shown_requires_focus_and_whole_text_or_scrolled_suffix(focus, box, text, is_shown):
    assert keystrokes.is_text_shown(Screen(focus, box), text) is is_shown


@pytest.mark.parametrize("fault", [{"blocking_reason": Reason.NO_TMUX}, {"focus": Focus.UNKNOWN}])
def test_unreadable_screen_does_not_confirm_pending_key(model, fault):
    model.add_stop()
    model.run_until(PasteText)
    observation = model.build_observation()
    screen = replace(observation.snapshot.screen, focus=fault.get("focus", Focus.INPUT))
    observation = replace(
        observation, blocking_reason=fault.get("blocking_reason"), snapshot=replace(observation.snapshot, screen=screen)
    )
    assert keystrokes.update_input(model.state, observation, model.now).input.pending_key


def test_dialog_does_not_count_as_draft_edit(model):
    model.type_text(DRAFT)
    model.run_step()
    model.update_screen(focus=Focus.LIMIT_MENU)
    model.run_step()
    assert model.state.input.text == DRAFT


def test_draft_is_not_reported_restored_before_stash_key_takes_effect(model):
    model.add_stop()
    model.type_text(DRAFT)
    model.start_hang()
    model.run_for(2 * 3600)
    assert LogEvent.DRAFT_RESTORED not in model.log_events
    model.end_hang()
    model.run_for(60)
    assert (LogEvent.DRAFT_RESTORED in model.log_events, model.state.input.stashed_draft) == (True, None)


def test_pending_key_is_not_reported_before_timeout(model):
    model.add_stop()
    model.start_hang()
    model.run_until(PasteText)
    model.run_for(5)
    assert model.status.reason is None


@pytest.mark.parametrize("is_recorded", [False, True])
def test_menu_reopened_by_new_refusal_confirms_escape(is_recorded):
    model = Model(is_recorded=is_recorded)
    model.add_stop(has_menu=True)
    model.start_hang()
    model.run_until(Key.CLOSE_DIALOG)
    model.run_for(60)
    assert model.state.input.pending_key
    if is_recorded:
        model.stop = replace(model.stop, at=model.now)
    else:
        model.update_screen(turn=LastTurn(is_visible=True, prompt="prompt_source"), stash=StashState.FREE)
    assert not keystrokes.update_input(model.state, model.build_observation(), model.now).input.pending_key
