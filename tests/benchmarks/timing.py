"""Measures durations in milliseconds, and prints results."""

import statistics
import time


def print_result(name, value):
    print(f"{name:66}{value}", flush=True)


def measure_ms(action, *arguments, **options):
    start_time = time.perf_counter()
    action(*arguments, **options)
    return (time.perf_counter() - start_time) * 1000


def measure_median_ms(round_count, action, *arguments, **options):
    return statistics.median(measure_ms(action, *arguments, **options) for _ in range(round_count))


def print_median(name, samples):
    print_result(name, f"{statistics.median(samples):.0f} ms")


def benchmark_command(sandbox, command_line, scenario, round_count):
    print_median(
        f"{command_line}, {scenario}", [measure_ms(sandbox.run_cli, *command_line.split()) for _ in range(round_count)]
    )
