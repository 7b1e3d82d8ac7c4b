"""Read-back, erasure and checkpoints. The model asserts that no key submits or erases the user's text."""

import random
from copy import replace
from itertools import count

import pytest

from claude_restarter.claude.keyboard import Key
from claude_restarter.claude.pasting import split_message
from claude_restarter.claude.patterns import AutoContinueState
from claude_restarter.claude.screen import Focus, InputBox
from claude_restarter.policy.input_box import build_checkpoint, erase_unsent_message
from claude_restarter.policy.observation import (
    Request,
)
from claude_restarter.policy.reasons import Event, Reason
from claude_restarter.policy.state import (
    Blocked,
    InputState,
    PasteText,
    PolicyState,
    PressKey,
)
from support.model import DRAFT, LONG_MESSAGE, Model, ScrollingModel

LONG_MESSAGES = [
    LONG_MESSAGE,
    "go " * 150 + "on",
    "x" * 400,
    "\n".join(["test", "fix", "", "test"] * 4),
    "続けて 한글 " * 30 + "é",
]


def build_scrolling_model(message=LONG_MESSAGE, box_height=3):
    model = ScrollingModel(box_height, retry_message=message)
    model.add_stop(resets_in=1)
    return model


def count_keys():
    model = build_scrolling_model()
    model.run_for(600)
    return len(model.action_log)


KEY_COUNT = count_keys()


class TwoRowModel(Model):
    """Only the last two rows of the input box are visible."""

    def render_screen(self):
        rows = self.text.split("\n")
        visible_text = "\n".join(rows[-2:])
        return replace(super().render_screen(), box=InputBox(visible_text, visible_text, rows_above=len(rows[:-2])))


@pytest.mark.parametrize("message", LONG_MESSAGES)
def test_long_message_is_sent_whole(message):
    model = build_scrolling_model(message)
    model.run_for(600)
    assert (model.accepted, model.text, model.actions.count(Key.MOVE_LEFT)) == ([message], "", 1)


@pytest.mark.parametrize("draft", [DRAFT, f"{DRAFT} " * 60])
def test_draft_typed_during_input_lag_is_neither_sent_nor_changed(draft):
    model = build_scrolling_model()
    model.start_hang()
    model.run_until(PasteText)
    model.type_text(draft)
    model.end_hang()
    model.run_for(600)
    assert (model.accepted, model.text) == ([LONG_MESSAGE], draft)


@pytest.mark.parametrize("key_count", range(1, KEY_COUNT))
@pytest.mark.parametrize("is_lagging", [False, True])
def test_edit_at_start_of_message_is_never_submitted(key_count, is_lagging):
    """Ctrl+A, text and Ctrl+E, all between two observations; with lag, before our next key."""
    model = build_scrolling_model()
    model.run_actions(key_count)
    if is_lagging and key_count < KEY_COUNT - 1:
        model.start_hang()
        model.run_actions(key_count + 1)
    model.text, model.after_cursor_count = DRAFT + model.text, 0
    model.end_hang()
    model.run_for(900)
    assert (model.accepted, model.text.startswith(DRAFT)) == ([LONG_MESSAGE], True)


@pytest.mark.parametrize("key_count", range(1, KEY_COUNT))
def test_text_typed_at_cursor_stays_and_message_is_sent_again(key_count):
    model = build_scrolling_model()
    model.run_actions(key_count)
    model.type_text(DRAFT)
    model.run_for(900)
    assert (model.accepted, model.text.strip()) == ([LONG_MESSAGE], DRAFT)


@pytest.mark.parametrize("message", LONG_MESSAGES)
@pytest.mark.parametrize("key_count", [1, 2, 3, 8])
def test_cancel_erases_partly_entered_message(message, key_count):
    model = build_scrolling_model(message)
    model.run_actions(key_count)
    model.run_step(Request.CANCEL)
    model.run_for(900)
    assert (model.submit_times, model.text.strip()) == ([], "")


def test_hidden_rows_are_not_trusted_after_observation_gap():
    model = build_scrolling_model()
    model.run_actions(KEY_COUNT - 1)
    model.now += 60
    assert model.run_step() is None
    model.run_for(600)
    assert (model.accepted, Key.ERASE_LINE in model.actions) == ([LONG_MESSAGE], True)


def test_box_too_small_for_read_back_blocks_until_now():
    model = build_scrolling_model(box_height=1)
    model.run_for(3600)
    assert (model.submit_times, model.status.reason, model.events[-1]) == ([], Reason.NOT_VERIFIED, Event.NEEDS_USER)
    model.box_height = 3
    model.run_step(Request.NOW)
    model.run_for(600)
    assert model.accepted == [LONG_MESSAGE]


def test_emoji_typed_by_user_prevents_enter():
    model = Model()
    model.add_stop()
    model.run_until(PasteText)
    model.type_text("👍")
    model.run_for(20)
    assert model.submit_times == []


@pytest.mark.parametrize(
    ("ending", "expected_tail"),
    [("end", "d "), ("see @src/a.py", " @src/a.py "), ("a\\b", "\\b "), ("done 👍🏽", "e 👍🏽 "), ("x\n👍", "x\n👍 ")],
)
def test_tail_starts_where_enter_submits(ending, expected_tail):
    assert split_message(f"{LONG_MESSAGE} {ending}", 18, 60)[1] == expected_tail


def test_chunks_and_tail_concatenate_to_message():
    generator = random.Random(1)
    for _ in range(300):
        message = "a" + "".join(generator.choices("ab  \n@/続\\", k=generator.randrange(900))) + "z"
        chunks, tail = split_message(message, generator.randrange(11, 60), generator.randrange(10, 250))
        assert "".join(chunks) + tail == f"{message} "
        assert all(len(chunk) < 500 and "\n" not in chunk[:-1] for chunk in chunks)


def test_draft_that_replaced_message_keeps_text_equal_to_tail():
    model = build_scrolling_model()
    model.run_actions(4)
    model.text, model.after_cursor_count = f"{DRAFT} 9 ", 2
    model.run_for(900)
    assert (model.accepted, model.text) == ([LONG_MESSAGE], f"{DRAFT} 9 ")


@pytest.mark.parametrize("message", [LONG_MESSAGE, "go on"])
def test_message_is_erased_from_any_cursor_position(message):
    model = build_scrolling_model(message)
    model.run_actions(6 if message == LONG_MESSAGE else 1)
    model.after_cursor_count = len(model.text)
    model.run_step(Request.CANCEL)
    model.run_for(900)
    assert (model.submit_times, model.text.strip()) == ([], "")


def test_hidden_rows_are_not_trusted_after_undelivered_enter():
    model = build_scrolling_model()
    model.run_actions(KEY_COUNT - 1)
    model.undelivered_key_count = 1
    model.run_until(Key.SUBMIT)
    model.text = DRAFT + model.text
    model.run_for(900)
    assert (model.accepted, model.text) == ([LONG_MESSAGE], DRAFT)


@pytest.mark.parametrize("change", ["resize", "next stop"])
def test_failed_read_back_blocks_only_same_message_and_pane_size(change):
    model = build_scrolling_model(box_height=1)
    model.run_for(3600)
    model.box_height = 3
    model.update_screen(height=17) if change == "resize" else model.add_stop()
    model.run_for(7200)
    assert model.accepted == [LONG_MESSAGE]


@pytest.mark.parametrize(
    ("box", "own_text", "action"),
    [
        (InputBox("on", "on", rows_above=1), "goon", PressKey(Key.ERASE_LINE)),
        (InputBox("👍", "👍", rows_above=1), "goon", None),
        (InputBox("x go on", "x go on"), "goon", PressKey(Key.BACKSPACE, 4)),
        (InputBox("x ﬁn", "x ﬁn"), "fin", PressKey(Key.BACKSPACE, 1)),
        (InputBox("x go on"), "goon", None),
    ],
)
def test_erase_key_depends_on_position_of_own_text(model, box, own_text, action):
    state = PolicyState(input=InputState(own_text=own_text, text=box.text))
    assert erase_unsent_message(state, model.build_observation(), box, model.now)[1] == action


@pytest.mark.parametrize("text", ["", "x go on"])
def test_nothing_is_erased_while_user_types(model, text):
    state = PolicyState(input=InputState(own_text="goon", text=text, edited_at=model.now))
    _, action = erase_unsent_message(state, model.build_observation(), InputBox(text, text), model.now)
    assert isinstance(action, Blocked) is bool(text)


def test_emoji_only_rows_do_not_match_message_suffix():
    model = TwoRowModel()
    model.add_stop()
    model.run_until(PasteText)
    model.type_text(f"{DRAFT}\n👍\n👍")
    model.run_for(20)
    assert (len(model.action_log), model.submit_times) == (1, [])


def test_tall_message_with_repeated_row_is_erased_completely():
    model = TwoRowModel(retry_message="test\nfix\ntest\ncommit")
    model.add_stop()
    for _ in range(4):
        model.run_until(PasteText)
    model.run_step(Request.CANCEL)
    model.run_for(60)
    assert (model.submit_times, model.text) == ([], "")


def start_message(message, is_follow_up, draft=DRAFT):
    model = ScrollingModel(retry_message=message)
    model.type_text(draft)
    model.queue_messages(message) if is_follow_up else model.add_stop(resets_in=1)
    return model


def kill_at_next_key(model, is_delivered):
    """Kill the monitor after it has committed the checkpoint of its next key. Return False if there is no next key."""
    model.start_hang()
    model.run_for(200, max_actions=1)
    has_key = bool(model.buffered_actions)
    model.buffered_actions = model.buffered_actions if is_delivered else []
    model.end_hang()
    model.restart_monitor()
    return has_key


@pytest.mark.parametrize("message", ["go on", "one\ntwo", *LONG_MESSAGES])
@pytest.mark.parametrize("is_follow_up", [False, True])
@pytest.mark.parametrize("is_delivered", [False, True])
def test_kill_at_any_key_sends_message_once_and_restores_draft(message, is_follow_up, is_delivered):
    for key_count in count():
        model = start_message(message, is_follow_up)
        model.run_actions(key_count)
        if not kill_at_next_key(model, is_delivered):
            break
        model.run_for(300, poll_seconds=60)
        assert (model.accepted, model.text, model.stash) == ([message], DRAFT, None), key_count
        assert build_checkpoint(model.state) is None
    assert key_count >= 3


@pytest.mark.parametrize("message", ["go on", "one\ntwo", *LONG_MESSAGES])
@pytest.mark.parametrize("is_delivered", [False, True])
def test_kill_at_any_erase_key_erases_message_and_restores_draft(message, is_delivered):
    for key_count in count():
        model = start_message(message, is_follow_up=True)
        model.run_actions(8 if message in LONG_MESSAGES else 2 + message.count("\n"))
        model.queued_messages = ()
        model.run_actions(len(model.action_log) + key_count)
        if not kill_at_next_key(model, is_delivered):
            break
        model.run_for(300, poll_seconds=60)
        assert (model.prompts, model.text, model.stash) == ([], DRAFT, None), key_count
    assert key_count >= 2


@pytest.mark.parametrize("is_delivered", [False, True])
@pytest.mark.parametrize("key_count", range(3))
def test_kill_while_stopping_countdown_restores_draft(key_count, is_delivered):
    model = Model()
    model.add_stop()
    model.auto_continue = AutoContinueState.COUNTING
    model.type_text(DRAFT)
    model.run_step(Request.CANCEL)
    model.run_actions(key_count)
    assert kill_at_next_key(model, is_delivered)
    model.run_for(120)
    assert (model.auto_continue, model.text, model.stash) == (AutoContinueState.CANCELLED, DRAFT, None)


@pytest.mark.parametrize(
    ("key_count", "user_text"),
    [(0, "then"), (1, "then"), (1, "ok then go on"), (1, "then go on later"), (0, "I will then go on")],
    ids=["prefix after paste", "prefix after Enter", "suffix after Enter", "longer after Enter", "suffix after paste"],
)
def test_user_text_resembling_message_is_not_erased_after_kill(key_count, user_text):
    model = start_message("go on", is_follow_up=True, draft="")
    model.run_actions(key_count)
    kill_at_next_key(model, is_delivered=True)
    model.text, model.queued_messages = user_text, ()
    model.run_for(120)
    assert model.text == user_text


def test_restored_draft_equal_to_message_is_not_erased_after_kill():
    model = start_message("go on", is_follow_up=True, draft="then go on 👍")
    model.run_actions(2)
    kill_at_next_key(model, is_delivered=True)
    model.run_for(120)
    assert (model.accepted, model.text) == (["go on"], "then go on 👍")


@pytest.mark.parametrize("is_follow_up", [False, True])
def test_blocked_message_is_erased_from_draft_after_kill(is_follow_up):
    model = start_message("go on", is_follow_up)
    model.blocks_prompts = True
    model.run_actions(2)
    kill_at_next_key(model, is_delivered=True)
    model.run_for(120)
    assert (model.text, model.status.reason) == (DRAFT, Reason.BLOCKED_BY_HOOK)


def test_checkpoint_is_kept_until_input_box_has_focus():
    model = start_message("one\ntwo", is_follow_up=True)
    model.run_actions(2)
    kill_at_next_key(model, is_delivered=False)
    expected = build_checkpoint(model.state)
    model.update_screen(focus=Focus.PERMISSION)
    model.run_for(120)
    assert build_checkpoint(model.state) == expected
    model.update_screen(focus=Focus.INPUT)
    model.run_for(120)
    assert (model.accepted, model.text) == (["one\ntwo"], DRAFT)
