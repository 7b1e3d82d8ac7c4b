import json
from pathlib import Path

import pytest

SCREEN_PATH = Path(__file__).parents[1] / "screens/classic-limit-prompt.ansi"


def test_doctor_reflects_install_and_uninstall(sandbox):
    assert "has no claude function" in sandbox.run_cli("doctor", expected_exit_code=1)
    sandbox.run_cli("install")
    assert "the claude function is in" in sandbox.run_cli("doctor")
    sandbox.run_cli("uninstall")
    assert not any(
        path.exists()
        for path in (sandbox.profile_file, sandbox.function_file, sandbox.home / ".claude/skills/restarter")
    )
    assert list(sandbox.profile_file.parent.iterdir()) == []
    assert "uninstalled" in sandbox.run_cli("doctor", expected_exit_code=1)


def test_ide_installs_and_removes_plugin(sandbox):
    sandbox.run_cli("ide", "install")
    assert (sandbox.home / ".claude/skills/restarter/hooks/hooks.json").exists()
    sandbox.run_cli("ide", "disable")
    assert not (sandbox.home / ".claude/skills/restarter").exists()


def test_config_is_in_appdata_and_supports_unicode(sandbox):
    (sandbox.home / ".claude-restarter.json").unlink()
    sandbox.run_cli("message", "%OS% * café 続")
    assert "%OS% * café 続" in sandbox.run_cli("message")
    assert "続" in (sandbox.home / "AppData/Roaming/claude-restarter/config.json").read_text("utf-8")


def test_status_reflects_disable_and_enable(sandbox):
    for command in ("disable", "enable"):
        sandbox.run_cli(command)
        assert json.loads(sandbox.run_cli("status", "--json"))["disabled"] is (command == "disable")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_explain_reads_file_in_either_encoding(sandbox, encoding):
    (sandbox.project / "screen").write_text(SCREEN_PATH.read_text("utf-8"), encoding)
    assert json.loads(sandbox.run_cli("explain", "--json", "screen"))["stop"] == "limit"


@pytest.mark.parametrize("command", ["attach", "explain"])
def test_pane_command_error_mentions_wsl(sandbox, command):
    (line,) = sandbox.run_cli(command, expected_exit_code=1).splitlines()
    assert "WSL" in line


def test_demo_resumes_without_api_requests(sandbox):
    assert "Migrated" in sandbox.run_cli("demo")
    assert sandbox.api.messages == []
