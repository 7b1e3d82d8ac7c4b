"""End-to-end tests: custom key bindings, a hidden stash indicator, and user input during a paste."""

import json
import time

import pytest

from support.sandbox import TASK

DRAFT = "and then drop the old"


def write_key_bindings(sandbox, **contexts):
    bindings = [{"context": context, "bindings": keys} for context, keys in contexts.items()]
    sandbox.write_file(".claude/keybindings.json", json.dumps({"bindings": bindings}))
    time.sleep(2)  # Wait for Claude Code to reload the file.


def test_key_bindings_are_reloaded_while_waiting(installed_sandbox):
    terminal = installed_sandbox.start_claude()
    installed_sandbox.api.set_usage_limit(7200)
    terminal.submit_prompt(TASK)
    installed_sandbox.wait_for_state("waiting")
    write_key_bindings(
        installed_sandbox, Confirmation={"escape": None}, Chat={"enter": "chat:newline", "ctrl+s": "chat:submit"}
    )
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_state("held", "keybindings.json")
    write_key_bindings(
        installed_sandbox,
        Confirmation={"escape": None, "ctrl+q": "confirm:no"},
        Chat={"enter": "chat:newline", "ctrl+s": "chat:submit"},
    )
    installed_sandbox.wait_for_single_resume()


def test_draft_is_stashed_with_rebound_key_and_not_submitted(installed_sandbox):
    terminal = installed_sandbox.start_limited_claude()
    write_key_bindings(installed_sandbox, Chat={"ctrl+s": "chat:submit", "alt+k": "chat:stash"})
    terminal.send_keys(DRAFT)
    installed_sandbox.lift_limit()
    assert DRAFT not in "".join(installed_sandbox.wait_for_single_resume().prompts)
    terminal.wait_for_text(f"❯ {DRAFT}")


@pytest.mark.parametrize(("renderer", "draft"), [("fullscreen", "/us"), ("default", "look at @")])
def test_resume_is_held_while_completion_list_hides_stash_indicator(installed_sandbox, renderer, draft):
    installed_sandbox.write_claude_settings(tui=renderer)
    terminal = installed_sandbox.start_limited_claude()
    for keys in ("first thought", "\x13", draft):
        terminal.send_keys(keys)
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_state("held", "hides whether another is stashed")
    terminal.send_keys("\x15")
    installed_sandbox.wait_for_single_resume()
    terminal.wait_for_text("❯ first thought")


def start_multiline_paste(sandbox):
    """Return a terminal in which the monitor has pasted the first lines of a 12-line message."""
    sandbox.write_config(retryMessage="\n".join(f"step {index}" for index in range(12)))
    terminal = sandbox.start_limited_claude()
    sandbox.lift_limit()
    terminal.wait_for_text("step 1")
    return terminal


def test_cancel_during_paste_erases_message(installed_sandbox):
    terminal = start_multiline_paste(installed_sandbox)
    installed_sandbox.run_cli("cancel")
    terminal.wait_for_text_absent("step")
    assert (installed_sandbox.wait_for_state("cancelled")["resumes_at"], installed_sandbox.get_resume_messages()) == (
        None,
        [],
    )


def test_user_input_during_paste_is_preserved_as_draft(installed_sandbox):
    terminal = start_multiline_paste(installed_sandbox)
    terminal.send_keys(DRAFT)
    installed_sandbox.wait_for_log("the draft is back", timeout_seconds=120)
    assert installed_sandbox.wait_for_single_resume().text.splitlines() == [f"step {index}" for index in range(12)]
    terminal.wait_for_text(f"─❯ {DRAFT}─")
