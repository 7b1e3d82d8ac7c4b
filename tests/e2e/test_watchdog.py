"""End-to-end tests: the watchdog that replaces a killed monitor."""

from claude_restarter.monitor.supervisor import MAX_CRASH_COUNT


def kill_monitor(sandbox):
    """Kill the monitor, once it has started its watchdog."""
    sandbox.wait_for_state("waiting")
    sandbox.wait_until(lambda: sandbox.find_watchdogs())
    (monitor,) = sandbox.find_monitors()
    monitor.kill()
    sandbox.wait_until(lambda: monitor not in sandbox.find_monitors())


def test_killed_monitor_of_pane_is_replaced_and_keeps_schedule(installed_sandbox):
    installed_sandbox.start_limited_claude()
    original_session = installed_sandbox.wait_for_state("waiting")
    kill_monitor(installed_sandbox)
    installed_sandbox.wait_until(lambda: installed_sandbox.list_sessions() == [original_session])
    installed_sandbox.lift_limit()
    installed_sandbox.wait_for_single_resume()


def test_repeated_deaths_stop_replacement_and_notify(installed_sandbox):
    list_notifications = installed_sandbox.record_notifications()
    installed_sandbox.start_limited_panel()
    for _ in range(MAX_CRASH_COUNT):
        kill_monitor(installed_sandbox)
    installed_sandbox.wait_for_log("its monitor crashed repeatedly")
    installed_sandbox.wait_until(lambda: not (installed_sandbox.find_watchdogs() or installed_sandbox.find_monitors()))
    assert [notification["event"] for notification in list_notifications()] == ["waiting", "needs-user"]
    assert installed_sandbox.read_log().count("a new monitor took over") == MAX_CRASH_COUNT - 1
    installed_sandbox.wait_for_state("unwatched", "its monitor has exited")


def test_killed_monitor_is_not_replaced_after_uninstall(installed_sandbox):
    installed_sandbox.start_limited_panel()
    installed_sandbox.wait_for_state("waiting")
    (watchdog,) = installed_sandbox.wait_until(installed_sandbox.find_watchdogs)
    watchdog.suspend()  # Its delay must not end before `uninstall` does.
    kill_monitor(installed_sandbox)
    installed_sandbox.run_cli("uninstall")
    watchdog.resume()
    installed_sandbox.wait_until(lambda: watchdog not in installed_sandbox.find_processes())
    assert ("a new monitor took over" in installed_sandbox.read_log(), installed_sandbox.find_monitors()) == (False, [])
