import pytest

from claude_restarter.config import Config
from windows import shims
from windows.sandbox import ONE_LINE_TASK, TASK


@pytest.mark.parametrize("shim_name", ["NPM_PROGRAM", "NPM_SCRIPT", "PNPM_PROGRAM", "PNPM_SCRIPT", "ONE_LINE"])
def test_task_passes_through_shim_unchanged(sandbox, shim_name):
    sandbox.install_shim(getattr(shims, shim_name))
    assert sandbox.run_cli("run", TASK).strip() == "All done."
    assert sandbox.list_answered_prompts() == [[TASK]]


def test_task_passes_through_nested_shims(sandbox):
    sandbox.install_shim(r'@"%~dp0npm.cmd" %*')
    (sandbox.bin_directory / "npm.cmd").write_text(shims.NPM_PROGRAM)
    sandbox.run_cli("run", TASK)
    assert sandbox.list_answered_prompts() == [[TASK]]


def test_user_wrapper_runs_for_each_attempt(sandbox):
    sandbox.install_shim(shims.WRAPPER)
    sandbox.api.set_usage_limit(2)
    sandbox.run_cli("run", ONE_LINE_TASK)
    assert sandbox.list_answered_prompts() == [[ONE_LINE_TASK, Config().retry_message]]
    assert {message.model for message in sandbox.api.messages} == {"chosen-by-the-wrapper"}


def test_multiline_task_is_rejected_for_user_wrapper(sandbox):
    sandbox.install_shim(shims.WRAPPER)
    assert "line break" in sandbox.run_cli("run", TASK, expected_exit_code=1)
    assert sandbox.api.messages == []


def test_unmonitored_arguments_are_not_interpreted_by_cmd(sandbox):
    sandbox.install_shim(shims.WRAPPER)
    sandbox.run_cli("exec", "--", "claude", "-p", "a&echo.>%OS%", CLAUDE_RESTARTER="off")
    assert sandbox.list_answered_prompts() == [["a&echo.>%OS%"]]
    assert list(sandbox.project.iterdir()) == []


def test_claude_in_project_directory_is_not_executed(sandbox):
    (sandbox.project / "claude.cmd").write_text("@echo the project's")
    assert sandbox.run_cli("run", "task").strip() == "All done."
