"""End-to-end tests: usage readings, the reserve, the order and the usage warning."""

import json
import sys
import time

from e2e.scripted_api import build_tool_call, use_scripted_api
from e2e.test_mod import replace_python, start_idle_panel

from support.readings import build_usage_headers


def list_glob_calls(call_count):
    return [build_tool_call("Glob", pattern=f"{index}.txt") for index in range(call_count)]


def wait_for_results(panel, result_count):
    panel.sandbox.wait_until(lambda: panel.read_output().count('"type":"result"') == result_count)


def test_panel_and_print_mode_report_readings_without_starting_python(installed_sandbox):
    script = f'#!/bin/sh\ntouch "$HOME/python-started"\nexec {sys.executable} "$@"\n'
    replace_python(installed_sandbox, installed_sandbox.write_executable("traced-python", script))
    installed_sandbox.run_cli("reserve", "--weekly", "20")
    installed_sandbox.api.headers = build_usage_headers(42, 17)
    start_idle_panel(installed_sandbox)
    assert installed_sandbox.run_cli("usage", "--short").stdout == "5-hour 42% · weekly 17%\n"
    installed_sandbox.api.headers = build_usage_headers(45, 18)
    assert installed_sandbox.run_command("claude", "-p", "hello").stdout == "All done.\n"
    (account,) = json.loads(installed_sandbox.run_cli("usage", "--json").stdout)["accounts"]
    assert ([each["used_percent"] for each in account["windows"]], len(account["sessions"])) == ([45, 18], 2)
    assert not (installed_sandbox.home / "python-started").exists()


def test_run_is_paused_inside_reserve_until_it_is_cleared(installed_sandbox):
    api = use_scripted_api(installed_sandbox, *list_glob_calls(5))
    api.headers = build_usage_headers(10, 85)
    installed_sandbox.run_cli("reserve", "--weekly", "20")
    process = installed_sandbox.start_process("claude-restarter", "run", "work")
    installed_sandbox.wait_for_state("waiting", "the weekly window is inside your reserve")
    time.sleep(3)
    assert len(api.accepted_requests) in (1, 2)
    assert process.poll() is None and "finished" not in installed_sandbox.read_log()
    installed_sandbox.run_cli("reserve", "--clear")
    stdout, stderr = process.communicate(timeout=60)
    assert (process.returncode, api.steps, "All done." in stdout) == (0, [], True), stderr


def test_users_prompt_is_not_held_inside_reserve_but_follow_up_is(installed_sandbox):
    api = use_scripted_api(installed_sandbox, "Hello.", *list_glob_calls(3))
    api.headers = build_usage_headers(10, 85)
    installed_sandbox.run_cli("reserve", "--weekly", "20")
    panel = start_idle_panel(installed_sandbox)
    panel.submit_prompt("more")
    wait_for_results(panel, 2)
    assert len(api.accepted_requests) == 5
    installed_sandbox.run_cli("then", "open a PR")
    installed_sandbox.wait_for_state("waiting", "inside your reserve")
    assert len(api.accepted_requests) == 5


def test_two_sessions_go_on_in_order(installed_sandbox):
    installed_sandbox.api.set_usage_limit(7200)
    for name in ("site", "billing"):
        installed_sandbox.start_panel("--name", name).submit_prompt(f"task {name}")
    installed_sandbox.wait_until(
        lambda: [each["state"] for each in installed_sandbox.list_sessions()] == ["waiting", "waiting"]
    )
    installed_sandbox.run_cli("order", "billing", "site")
    installed_sandbox.run_cli("then", "--session", "billing", "open a PR")
    installed_sandbox.wait_for_state("waiting", "after billing in the order")
    # A reading from a third process shows that the limit was lifted, which makes both resumes due at once.
    time.sleep(3)
    installed_sandbox.api.rejection, installed_sandbox.api.headers = None, build_usage_headers(1, 17)
    installed_sandbox.api.response_delay_seconds = 2
    installed_sandbox.run_command("claude", "-p", "hello")
    installed_sandbox.wait_until(lambda: len(installed_sandbox.get_resume_messages()) == 4)
    assert [(each.prompts[0], each.text[:9]) for each in installed_sandbox.get_resume_messages()[1:]] == [
        ("task billing", "Continue "),
        ("task billing", "open a PR"),
        ("task site", "Continue "),
    ]


def test_warning_arrives_once_for_two_processes(installed_sandbox):
    list_notifications = installed_sandbox.record_notifications()
    installed_sandbox.api.headers = build_usage_headers(91, 17)
    panel = start_idle_panel(installed_sandbox)
    installed_sandbox.wait_until(list_notifications)
    panel.submit_prompt("more")
    wait_for_results(panel, 2)
    assert installed_sandbox.run_command("claude", "-p", "hello").stdout == "All done.\n"
    assert [(each["event"], each["kind"], each["used_percent"]) for each in list_notifications()] == [
        ("usage-warning", "five_hour", 91)
    ]
