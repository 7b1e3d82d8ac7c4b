"""The cost of the rc block, and of the monitors, with 1 session and with 50."""

import time

from benchmarks.meter import ResourceMeter
from benchmarks.sessions import create_fake_claude_sandbox, start_sessions
from benchmarks.timing import measure_median_ms, print_result
from claude_restarter.install import shells
from support.sandbox import Sandbox

WARM_UP_SECONDS, MEASUREMENT_SECONDS = 15, 15


def benchmark_shell_startup():
    with Sandbox() as sandbox:
        for shell, source in [("bash", "."), ("zsh", "."), ("fish", "source")]:
            sandbox.run_cli("install", "--shell", shell)
            sandbox.write_file("block", shells.render_rc_block(shell))
            baseline_ms, with_block_ms = (
                measure_median_ms(41, sandbox.run_command, shell, "-c", f"{source} {path}")
                for path in ("/dev/null", "~/block")
            )
            print_result(f"the block adds to {shell}'s start", f"{with_block_ms - baseline_ms:.1f} ms")


def benchmark_with_sessions(session_count):
    with create_fake_claude_sandbox() as sandbox:
        start_sessions(sandbox, session_count)
        time.sleep(WARM_UP_SECONDS)
        monitors = sandbox.find_monitors()
        assert monitors
        with ResourceMeter(monitors) as meter:
            time.sleep(MEASUREMENT_SECONDS)
            cpu_ms_per_minute, rss_mb = (
                meter.read_cpu_ms() * 60 / MEASUREMENT_SECONDS / session_count,
                meter.read_rss_mb() / session_count,
            )
        print_result(f"each monitor, {session_count} waiting", f"{cpu_ms_per_minute:.1f} ms a minute, {rss_mb:.0f} MB")


def run_benchmarks(round_count):
    benchmark_shell_startup()
    benchmark_with_sessions(1)
    benchmark_with_sessions(50)
