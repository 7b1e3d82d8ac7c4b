import pytest

from claude_restarter.launch.run import is_progress_completed


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("- a\r\nCOMPLETED: all\r\n\r\n", True),
        ("\ufeff**COMPLETED:** all", True),
        ("## COMPLETED: all\n", True),
        ("COMPLETED: all\n- one more\n", False),
        ("- to do\n- COMPLETED: step 1\n", False),
        ("", False),
    ],
)
def test_only_last_line_completes_task(tmp_path, text, expected):
    path = tmp_path / "PROGRESS.md"
    path.write_bytes(text.encode())
    assert is_progress_completed(str(path)) is expected


def test_completed_line_from_before_task_does_not_complete_it(sandbox):
    (sandbox.project / "PROGRESS.md").write_text("COMPLETED: all\n")
    result = sandbox.run_cli("run", "--progress-file", "PROGRESS.md", "add a test", expected_exit_code=3)
    assert "unfinished" in result.stderr
