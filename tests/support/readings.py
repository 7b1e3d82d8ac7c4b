"""Writes usage readings as the mod does, and builds the response headers from which Claude Code takes them."""

import json
import time
import uuid
from datetime import UTC, datetime

from support.api import RATE_LIMIT_HEADER_PREFIX

READINGS_PATH = ".claude-restarter/readings"


def build_reading(at, cost_usd=0.25, **windows):
    """Each item of `windows` is a window's kind, with its percentage and the Unix time of its reset."""
    rate_limits = [
        {"kind": kind, "percentUsed": percent, "resetsAt": f"{datetime.fromtimestamp(resets_at, UTC):%FT%T.000Z}"}
        for kind, (percent, resets_at) in windows.items()
    ]
    return {"at": at, "costUsd": cost_usd, "rateLimits": rate_limits}


def write_readings(sandbox, *readings, name="billing", **environment):
    """Write the file of a process whose conversation ID and directory are `name`, and return its path."""
    batch = {"conversationId": name, "cwd": f"/work/{name}", "environment": environment, "readings": readings}
    return sandbox.write_file(f"{READINGS_PATH}/{name}.{uuid.uuid4()}.json", json.dumps(batch))


def build_usage_headers(five_hour_percent, weekly_percent):
    """Return headers whose reset times, hours away, are on the hour."""
    hour_start = int(time.time()) // 3600 * 3600
    fields = {
        "status": "allowed",
        "5h-utilization": five_hour_percent / 100,
        "5h-reset": hour_start + 4 * 3600,
        "7d-utilization": weekly_percent / 100,
        "7d-reset": hour_start + 80 * 3600,
    }
    return {RATE_LIMIT_HEADER_PREFIX + name: value for name, value in fields.items()}
