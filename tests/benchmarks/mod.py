"""What the plugin adds inside the real Claude Code, which is started without the shell function."""

import os
import select
import statistics
import termios
import time
from contextlib import ExitStack

from benchmarks.meter import ResourceMeter
from benchmarks.resource_usage import WARM_UP_SECONDS, sample_usage
from benchmarks.timing import measure_ms
from support.readings import READINGS_PATH, build_usage_headers
from support.sandbox import Sandbox

FRAME_TIMEOUT_SECONDS = 60
EMPTY_MOD = 'export const register = (on) => { on("session.start", (_$, e, next) => next(e)); };\n'


def measure_first_frame_ms(sandbox):
    """Return the milliseconds from the start of Claude Code until it draws the input box."""
    master_fd, slave_fd = os.openpty()
    termios.tcsetwinsize(slave_fd, (36, 100))
    output, start_time = b"", time.perf_counter()
    process = sandbox.start_process("claude", stdin=slave_fd, stdout=slave_fd, stderr=slave_fd)
    while "❯".encode() not in output:
        assert select.select([master_fd], [], [], FRAME_TIMEOUT_SECONDS)[0], output
        output += os.read(master_fd, 65536)
    elapsed_seconds = time.perf_counter() - start_time
    process.terminate()
    process.wait(timeout=60)
    sandbox.kill_processes()
    os.close(master_fd)
    os.close(slave_fd)
    return elapsed_seconds * 1000


def measure_print_ms(sandbox):
    def run_print():
        assert sandbox.run_command("claude", "-p", "hello").stdout == "All done.\n"

    return measure_ms(run_print)


def start_idle_claude(sandbox):
    """Have Claude Code answer one prompt, and return the processes that are neither it nor its descendants."""
    terminal = sandbox.open_terminal()
    initial_processes = sandbox.find_processes()
    terminal.send_line("command claude")
    terminal.wait_for_text("────\n❯")
    terminal.submit_prompt("hello")
    terminal.wait_for_text("All done")
    return initial_processes


def print_row(name, without_plugin, with_empty_mod, with_plugin):
    additions = f"{with_empty_mod - without_plugin:+11.1f}{with_plugin - without_plugin:+9.1f}"
    print(f"{name:58}{without_plugin:9.1f}{additions}", flush=True)


def run_benchmarks(round_count, minutes):
    with ExitStack() as stack:
        sandboxes = plain_sandbox, floor_sandbox, plugin_sandbox = [stack.enter_context(Sandbox()) for _ in range(3)]
        floor_sandbox.run_cli("install")
        floor_sandbox.write_file(".claude/skills/restarter/hooks/register.ts", EMPTY_MOD)
        plugin_sandbox.run_cli("install")
        for sandbox in sandboxes:
            sandbox.api.headers = build_usage_headers(42, 17)
        print(f"{'the plugin':58}{'without':>9}{'empty mod':>11}{'ours':>9}", flush=True)
        for name, measure in [
            ("first frame (ms)", measure_first_frame_ms),
            ("a whole claude -p (ms)", measure_print_ms),
        ]:
            # The first round fills the caches. The three are interleaved, so that a load spike affects all equally.
            samples = [[measure(sandbox) for sandbox in sandboxes] for _ in range(round_count + 1)][1:]
            print_row(name, *map(statistics.median, zip(*samples, strict=True)))
        assert list((plugin_sandbox.home / READINGS_PATH).iterdir()), "the mod has reported no reading"
        initial_processes = [process for sandbox in sandboxes for process in start_idle_claude(sandbox)]
        time.sleep(WARM_UP_SECONDS)
        assert plugin_sandbox.find_listeners() and not plain_sandbox.find_listeners()
        meters = {}
        for sandbox in sandboxes:
            processes = sandbox.find_processes(lambda process: process not in initial_processes)
            helpers = [each for each in processes if each.parent() in processes]
            groups = [each for each in processes if each not in helpers], helpers
            meters[sandbox] = [stack.enter_context(ResourceMeter(group)) for group in groups]
        usages = sample_usage(meters, minutes).values()
        print_row("resident memory, idle after one turn (MB)", *(usage.rss_mb for usage in usages))
        print_row("  of that, the listener processes", *(pair[1].read_rss_mb() for pair in meters.values()))
        print_row("CPU, idle after one turn (ms a minute)", *(usage.cpu for usage in usages))
