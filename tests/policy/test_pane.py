"""The choice of each key in a pane. The model asserts that every key is safe."""

import pytest

from claude_restarter.claude.keyboard import Key
from claude_restarter.claude.patterns import AutoContinueState
from claude_restarter.claude.screen import Focus, InputBox, StashState
from claude_restarter.claude.tracking import TurnState
from claude_restarter.policy.observation import (
    Request,
    ServiceState,
    TerminalState,
)
from claude_restarter.policy.reasons import Event, LogEvent, Reason, SessionState
from claude_restarter.policy.state import (
    PasteText,
    PressKey,
    Typing,
)
from support.model import DRAFT, Model

HOUR = 3600


def start_countdown(**config):
    model = Model(**config)
    resets_at, model.auto_continue = model.add_stop(), AutoContinueState.COUNTING
    model.run_for(60)
    return model, resets_at


def test_draft_is_stashed_after_30_idle_seconds_and_restored(model):
    resets_at = model.add_stop(resets_in=10)
    model.run_for(120)
    model.type_text(DRAFT)
    model.run_for(100)
    assert model.action_log[0] == (resets_at + 140, PressKey(Key.STASH))
    assert (len(model.accepted), model.text, Event.NEEDS_USER in model.events) == (1, DRAFT, False)


@pytest.mark.parametrize(
    ("stash", "screen", "reason"),
    [
        (DRAFT, {}, Reason.STASH_IN_USE),
        (DRAFT, {"stash": StashState.HIDDEN}, Reason.STASH_HIDDEN),
        (None, {"focus": Focus.SHELL_MODE}, Reason.SHELL_MODE),
        (None, {"focus": Focus.PERMISSION}, Reason.PERMISSION),
        (None, {"focus": Focus.OTHER_INPUT}, Reason.OTHER_INPUT),
        (None, {"focus": Focus.UNKNOWN}, Reason.UNKNOWN_SCREEN),
    ],
)
def test_held_state_has_reason_and_notifies_once(model, stash, screen, reason):
    model.stash = stash
    model.add_stop()
    model.type_text(DRAFT)
    model.update_screen(**screen)
    model.run_for(2 * HOUR)
    assert (model.status.state, model.status.reason, model.action_log) == (SessionState.HELD, reason, [])
    assert model.events == [Event.WAITING, Event.NEEDS_USER]


def test_paste_waits_five_seconds_after_user_clears_box(model):
    model.stash = DRAFT
    model.add_stop()
    model.type_text(DRAFT)
    model.run_for(2 * HOUR)
    model.clear_input()
    cleared_at = model.now
    model.run_for(60)
    assert (model.action_log[0][0], len(model.accepted)) == (cleared_at + 5, 1)


def test_truncated_box_is_treated_as_neither_empty_nor_draft(model):
    model.add_stop()
    model.type_text("…")
    model.update_screen(box=InputBox(is_truncated=True))
    model.run_for(2 * HOUR)
    assert (model.status.reason, model.action_log) == (Reason.PANE_TOO_SMALL, [])


def test_truncated_message_waits_for_larger_pane(model):
    model.add_stop()
    model.run_until(PasteText)
    full_text, model.text = model.text, model.text[:20]
    model.update_screen(box=InputBox(is_truncated=True))
    model.run_for(HOUR)
    assert (model.status.reason, len(model.action_log)) == (Reason.PANE_TOO_SMALL, 1)
    model.text = full_text
    model.run_for(10)
    assert len(model.accepted) == 1


def test_attachment_is_neither_submitted_nor_erased(model):
    """It may be the user's own paste."""
    model.add_stop()
    model.run_until(PasteText)
    model.text = "[Pasted text #1]"
    model.run_for(HOUR)
    assert (model.status.reason, len(model.action_log)) == (Reason.INPUT_MISMATCH, 1)
    model.run_step(Request.CANCEL)
    model.run_for(HOUR)
    assert (model.text, len(model.action_log)) == ("[Pasted text #1]", 1)


def test_nothing_is_typed_while_last_turn_is_not_visible(model):
    model.add_stop()
    model.run_for(60)
    model.turn = TurnState.OUT_OF_SIGHT
    model.run_for(2 * HOUR)
    assert (model.status.reason, model.action_log) == (Reason.TURN_NOT_VISIBLE, [])


@pytest.mark.parametrize(("focus", "key"), [(Focus.USAGE_PANEL, Key.CLOSE_DIALOG), (Focus.AGENTS, Key.LEAVE_AGENTS)])
def test_escape_closes_usage_panel_and_agent_list(model, focus, key):
    model.add_stop()
    model.update_screen(focus=focus, is_scrolled_up=model.is_recorded)
    model.run_for(2 * HOUR)
    assert (model.actions[: 1 + model.is_recorded], len(model.accepted)) == (
        [key, *[Key.JUMP_TO_BOTTOM] * model.is_recorded],
        1,
    )


def test_usage_panel_is_closed_for_follow_up(model):
    model.update_screen(focus=Focus.USAGE_PANEL)
    model.queue_messages("test it")
    model.run_for(60)
    assert (model.actions[0], model.accepted) == (Key.CLOSE_DIALOG, ["test it"])


@pytest.mark.parametrize("is_hung", [False, True])
def test_cancel_between_paste_and_enter_sends_nothing(model, is_hung):
    model.add_stop(resets_in=1)
    model.type_text(DRAFT)
    model.run_until(Key.STASH)
    if is_hung:
        model.start_hang()
    model.run_until(PasteText)
    model.now += 0.3
    model.run_step(Request.CANCEL)
    model.run_for(100)
    model.end_hang()
    model.run_for(60)
    assert (model.submit_times, model.text, model.stash, model.status.state) == (
        [],
        DRAFT,
        None,
        SessionState.CANCELLED,
    )


@pytest.mark.parametrize(
    "interference", [{"service_state": ServiceState.DISABLED}, {"is_foreground": False}, {"turn": TurnState.WORKING}]
)
def test_interruption_between_paste_and_enter_defers_enter(model, interference):
    model.add_stop()
    model.run_until(PasteText)
    before = {name: getattr(model, name) for name in interference}
    vars(model).update(interference)
    model.run_for(HOUR)
    assert len(model.action_log) == 1
    vars(model).update(before)
    model.run_for(10)
    assert len(model.accepted) == 1


@pytest.mark.parametrize(("focus", "accepted"), [(Focus.PERMISSION, 0), (Focus.SHELL_MODE, 0), (Focus.LIMIT_MENU, 1)])
def test_enter_is_never_sent_to_dialog_over_message(model, focus, accepted):
    model.add_stop()
    model.run_until(PasteText)
    model.update_screen(focus=focus)
    model.run_for(HOUR)
    assert len(model.accepted) == accepted


@pytest.mark.parametrize(
    ("screen", "key"),
    [({"focus": Focus.LIMIT_MENU}, Key.CLOSE_DIALOG), ({"is_scrolled_up": True}, Key.JUMP_TO_BOTTOM)],
)
def test_input_box_is_refocused_between_paste_and_enter(model, screen, key):
    model.add_stop()
    model.run_until(PasteText)
    model.run_for(0.1)
    model.update_screen(**screen)
    model.run_for(10)
    assert (model.actions[1:], len(model.accepted)) == ([key, Key.SUBMIT], 1)


def test_message_is_not_erased_without_input_focus(model):
    model.add_stop()
    model.run_until(PasteText)
    model.update_screen(focus=Focus.SHELL_MODE)
    model.run_step(Request.CANCEL)
    model.run_for(HOUR)
    assert len(model.action_log) == 1


@pytest.mark.parametrize("message", ["go on", "one\ntwo\nthree", "続けて… 한글"])
@pytest.mark.parametrize(("before", "after"), [("", f"{DRAFT} {DRAFT}"), (DRAFT, ""), (DRAFT, DRAFT)])
def test_text_typed_during_paste_is_preserved(message, before, after):
    model = Model(retry_message=message)
    model.add_stop()
    model.start_hang()
    model.run_until(PasteText)
    model.type_text(before)
    model.end_hang()
    model.type_text(after)
    model.run_for(25)
    assert len(model.action_log) == 1
    model.run_for(200)
    assert (model.accepted, model.text) == ([message], before + after)


def test_message_edited_by_user_becomes_draft(model):
    model.add_stop()
    model.run_until(PasteText)
    edited = model.text = model.text[:9]
    model.run_for(200)
    assert (len(model.accepted), model.text, Key.ERASE_LINE in model.actions) == (1, edited, False)


def test_continued_turn_erases_message_and_restores_draft():
    model = Model(retry_message="one\ntwo\nthree")
    model.add_stop(resets_in=1)
    model.type_text(DRAFT)
    model.run_until(PasteText)
    model.run_until(PasteText)
    model.turn = TurnState.ENDED
    model.run_for(60)
    assert (model.submit_times, model.text, model.stash) == ([], DRAFT, None)


@pytest.mark.parametrize("interference", ["new draft", "dialog", "working"])
def test_draft_is_restored_only_into_idle_empty_box(model, interference):
    model.add_stop(resets_in=1)
    model.type_text(DRAFT)
    model.run_until(Key.STASH)
    model.run_step(Request.CANCEL)
    model.type_text(f"{DRAFT}2" * (interference == "new draft"))
    model.update_screen(focus=Focus.SHELL_MODE if interference == "dialog" else Focus.INPUT)
    model.turn = TurnState.WORKING if interference == "working" else TurnState.STOPPED
    model.run_for(60)
    assert (len(model.action_log), LogEvent.DRAFT_NOT_RESTORED in model.log_events) == (1, interference == "new draft")


def test_draft_that_user_unstashed_and_erased_is_not_restored(model):
    model.add_stop(resets_in=1)
    model.type_text(DRAFT)
    model.run_until(Key.STASH)
    model.run_step(Request.CANCEL)
    model.stash = None
    model.run_for(60)
    assert (model.actions, Event.NEEDS_USER in model.events) == ([Key.STASH], False)


def test_message_left_by_earlier_monitor_is_submitted_not_stashed(model):
    model.add_stop()
    model.type_text(model.config.retry_message)
    model.run_for(2 * HOUR)
    assert model.actions == [Key.SUBMIT]


def test_menu_is_not_closed_before_resume_slot_or_while_working(model):
    model.add_stop(has_menu=True)
    model.run_step(Request.NOW)
    model.run_for(1.5)
    model.turn = TurnState.WORKING
    model.run_for(60)
    assert model.action_log == []


def test_stage_stays_typing_while_user_types_after_message(model):
    model.add_stop()
    model.run_until(PasteText)
    model.type_text(DRAFT)
    model.run_for(20)
    assert isinstance(model.state.stage, Typing)


@pytest.mark.parametrize(
    ("message", "draft", "box"), [("go on", "on", InputBox(rows_above=3)), ("🙂", "🙁", InputBox())]
)
def test_draft_resembling_message_is_not_submitted(message, draft, box):
    model = Model(retry_message=message)
    model.add_stop()
    model.type_text(draft)
    model.update_screen(box=box)
    model.run_until(PressKey)
    assert model.actions == [Key.STASH]


@pytest.mark.parametrize(("draft", "box"), [("...", InputBox()), (DRAFT, InputBox(is_truncated=True))])
def test_visible_draft_is_stashed(model, draft, box):
    model.add_stop()
    model.type_text(draft)
    model.update_screen(box=box)
    model.run_until(PressKey)
    assert model.actions == [Key.STASH]


def test_draft_restore_waits_for_claude_code_to_restore_it(model):
    model.add_stop(resets_in=1)
    model.type_text(DRAFT)
    model.run_until(Key.SUBMIT)
    model.text, model.stash = "", DRAFT
    model.run_for(10, poll_seconds=0.1)
    assert model.action_log[-1] == (pytest.approx(model.submit_times[0] + 2), PressKey(Key.STASH))


@pytest.mark.parametrize("draft", ["", DRAFT])
@pytest.mark.parametrize("is_vim_insert", [False, True])
def test_cancel_stops_countdown(draft, is_vim_insert):
    model, _ = start_countdown()
    model.type_text(draft)
    model.update_screen(is_vim_insert=is_vim_insert)
    model.run_step(Request.CANCEL)
    model.run_for(2 * HOUR)
    assert (model.auto_continue, model.status.reason, model.text) == (
        AutoContinueState.CANCELLED,
        Reason.CANCELLED,
        draft,
    )
    assert (model.actions.count(Key.STOP_COUNTDOWN), model.submit_times) == (1 + is_vim_insert, [])


def test_unstoppable_countdown_is_reported():
    model, _ = start_countdown()
    model.update_screen(focus=Focus.UNKNOWN)
    model.run_step(Request.CANCEL)
    assert (model.status.reason, model.action_log) == (Reason.CANCELLED_WITH_COUNTDOWN, [])


def test_running_turn_is_not_interrupted_to_stop_countdown():
    model, _ = start_countdown()
    model.turn = TurnState.WORKING
    model.run_step(Request.CANCEL)
    assert model.action_log == []


def test_custom_message_replaces_auto_continue():
    model, resets_at = start_countdown(retry_message="tests first")
    model.run_for(2 * HOUR)
    assert (model.action_log[0][0], model.actions[0]) == (resets_at - 180, Key.STOP_COUNTDOWN)
    assert (model.accepted, model.events) == (["tests first"], [Event.WAITING, Event.RESUMED, Event.FINISHED])


def test_countdown_is_stopped_on_time_with_long_poll_interval():
    model, resets_at = start_countdown(retry_message="tests first")
    model.run_for(2 * HOUR, poll_seconds=HOUR)
    assert model.action_log[0][0] == resets_at - 180


@pytest.mark.parametrize("case", ["given up", "no stop"])
def test_countdown_keeps_running_if_no_message_will_be_sent(case):
    model = Model(retry_message="tests first", max_retries=0)
    if case == "given up":
        model.add_stop()
    model.auto_continue = AutoContinueState.COUNTING
    model.run_for(2 * HOUR)
    assert model.action_log == []


def test_countdown_stop_is_not_logged_if_key_is_unbound():
    model, _ = start_countdown(retry_message="tests first")
    model.observation_fields["key_bindings"] = {}
    model.run_for(HOUR - 100)
    assert LogEvent.STOPPING_COUNTDOWN not in model.log_events


def test_transient_hint_is_not_read_as_free_stash():
    model, _ = start_countdown()
    model.terminal = TerminalState.NONE
    model.type_text(DRAFT)
    model.run_for(60)
    model.update_screen(stash=StashState.HIDDEN)
    model.run_step(Request.CANCEL)
    model.run_for(2)
    model.stash = "FWRD"  # The hints show the stash only from now on.
    model.run_for(60)
    assert model.actions == [Key.CLOSE_LIST, Key.STOP_COUNTDOWN_UNDER_DRAFT]
    assert (model.text, model.stash) == (DRAFT, "FWRD")
