import json
import subprocess
import threading
from contextlib import suppress

import psutil

from windows.sandbox import CLAUDE_EXECUTABLE, TASK, wait_until


def start_panel(sandbox):
    stream_flags = "--input-format", "stream-json", "--output-format", "stream-json", "--verbose"
    panel = sandbox.start_process(
        CLAUDE_EXECUTABLE, *stream_flags, stdin=subprocess.PIPE, CLAUDE_CODE_ENTRYPOINT="claude-vscode"
    )
    threading.Thread(target=panel.stdout.read, daemon=True).start()
    send_prompt(panel, TASK)
    return panel


def send_prompt(panel, text):
    print(json.dumps({"type": "user", "message": {"role": "user", "content": text}}), file=panel.stdin, flush=True)


def close_panel(sandbox, panel):
    """Close `panel` and wait until every process has exited, so that no further message can be sent."""
    panel.stdin.close()
    wait_until(lambda: not sandbox.find_processes())


def kill_monitor(sandbox, include_watchdog):
    """The watchdog has the monitor's command in a variable that its script names. It is newer, and is killed first."""
    for process in sorted(sandbox.find_processes(), key=lambda each: -each.create_time()):
        with suppress(psutil.NoSuchProcess):
            argv = process.cmdline()
            if "claude_restarter.launch.monitor" in argv or (include_watchdog and "ON_PARENT_DEATH" in " ".join(argv)):
                process.kill()


def test_one_monitor_resumes_panel_once_per_limit(installed_sandbox):
    installed_sandbox.run_cli("message", "Weiter: 続けて")
    installed_sandbox.api.set_usage_limit(5)
    panel = start_panel(installed_sandbox)
    wait_until(installed_sandbox.list_answered_prompts)
    first_session = installed_sandbox.wait_for_state("watching")
    installed_sandbox.api.set_usage_limit(3600)
    send_prompt(panel, "more")
    assert installed_sandbox.wait_for_state("waiting")["id"] == first_session["id"]
    installed_sandbox.api.rejection = None
    installed_sandbox.run_cli("now")
    installed_sandbox.wait_for_state("watching")
    close_panel(installed_sandbox, panel)
    assert len(installed_sandbox.list_answered_prompts()) == 2
    assert installed_sandbox.list_answered_prompts()[0][-1] == "Weiter: 続けて"


def test_now_resumes_cancelled_panel(installed_sandbox):
    installed_sandbox.api.set_usage_limit(3600)
    panel = start_panel(installed_sandbox)
    installed_sandbox.wait_for_state("waiting")
    installed_sandbox.api.rejection = None
    installed_sandbox.run_cli("cancel")
    installed_sandbox.wait_for_state("cancelled")
    assert installed_sandbox.list_answered_prompts() == []
    installed_sandbox.run_cli("now")
    installed_sandbox.wait_for_state("watching")
    close_panel(installed_sandbox, panel)
    assert len(installed_sandbox.list_answered_prompts()) == 1


def test_enable_replaces_killed_monitor(installed_sandbox):
    installed_sandbox.api.set_usage_limit(3600)
    panel = start_panel(installed_sandbox)
    installed_sandbox.wait_for_state("waiting")
    kill_monitor(installed_sandbox, include_watchdog=True)
    installed_sandbox.wait_for_state("unwatched")
    installed_sandbox.run_cli("enable")
    installed_sandbox.wait_for_state("waiting")
    installed_sandbox.api.rejection = None
    installed_sandbox.run_cli("now")
    installed_sandbox.wait_for_state("watching")
    close_panel(installed_sandbox, panel)
    assert len(installed_sandbox.list_answered_prompts()) == 1


def test_watchdog_replaces_killed_monitor(installed_sandbox):
    installed_sandbox.api.set_usage_limit(3600)
    panel = start_panel(installed_sandbox)
    original_session = installed_sandbox.wait_for_state("waiting")
    kill_monitor(installed_sandbox, include_watchdog=False)
    assert installed_sandbox.wait_for_state("waiting")["resumes_at"] == original_session["resumes_at"]
    close_panel(installed_sandbox, panel)


def test_follow_up_is_sent_in_idle_panel(installed_sandbox):
    panel = start_panel(installed_sandbox)
    wait_until(installed_sandbox.list_answered_prompts)
    installed_sandbox.wait_for_state("watching")
    installed_sandbox.run_cli("then", "Weiter: 続けて")
    wait_until(lambda: len(installed_sandbox.list_answered_prompts()) > 1)
    installed_sandbox.wait_for_state("watching")
    close_panel(installed_sandbox, panel)
    assert [prompts[-1] for prompts in installed_sandbox.list_answered_prompts()[1:]] == ["Weiter: 続けて"]
