import threading

from claude_restarter.config import Config
from claude_restarter.system.desktop import Notifier, SleepInhibitor, build_desktop_command

SPECIAL_TEXT = """-u "; $(touch x) <b>\\n"""


def test_notification_text_is_not_part_of_applescript():
    *script, title, body = build_desktop_command("title", SPECIAL_TEXT, "darwin")
    assert (title, body, SPECIAL_TEXT in " ".join(script)) == ("title", SPECIAL_TEXT, False)


def test_notification_text_is_escaped_for_notify_send(sandbox, monkeypatch):
    sandbox.write_executable("notify-send", "#!/bin/sh\n")
    monkeypatch.setenv("PATH", str(sandbox.bin_directory))
    assert build_desktop_command("title", SPECIAL_TEXT, "linux")[-3:] == [
        "--",
        "title",
        """-u "; $(touch x) &lt;b&gt;\\\\n""",
    ]


def test_notifier_failure_is_logged():
    warning_logged = threading.Event()
    Notifier(lambda _: warning_logged.set()).send_notification(
        "", "", {}, Config(notifications=False, notify_command=("/no/such",))
    )
    assert warning_logged.wait(30)


def test_missing_sleep_inhibitor_is_logged_once(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    warnings = []
    inhibitor = SleepInhibitor(warnings.append)
    for is_active in (True, True, False, True):
        inhibitor.set_active(is_active)
    assert len(warnings) == 1
