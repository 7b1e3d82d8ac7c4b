"""A fake Claude Code: it writes the same files, reports a limit that resets at $RESET, and logs each key."""

import json
import os
import signal
import sys
import time
import tty
import uuid
from pathlib import Path

from support.records import build_answer, build_limit, build_prompt

LIMITED_PREFIX = "hit a limit"  # A prompt that starts with this is refused, with a reset within 2 s.


def main():
    arguments, reset_time = sys.argv[1:], int(os.environ["RESET"])
    requested_id = next(
        (arguments[index + 1] for index, argument in enumerate(arguments) if argument in ("--resume", "--session-id")),
        None,
    )
    conversation_id, claude_directory = requested_id or str(uuid.uuid4()), Path.home() / ".claude"
    banner, is_headless = f"Claude AI usage limit reached|{reset_time}", "-p" in arguments or "--print" in arguments
    with (claude_directory / f"projects/x/{conversation_id}.jsonl").open("ab", buffering=0) as transcript:
        if "--resume" not in arguments:
            final_record = build_answer(time.time()) if is_headless else build_limit(time.time(), reset_time, banner)
            transcript.write(build_prompt(time.time() - 0.001) + final_record)
        session_file = claude_directory / f"sessions/{os.getpid()}.json"
        session_info = {
            "sessionId": conversation_id,
            "cwd": os.getcwd(),
            "startedAt": time.time() * 1000,
            "status": "idle",
            "version": "2.1.361",
        }
        session_file.write_text(json.dumps(session_info | {"entrypoint": "sdk-cli" if is_headless else "cli"}))
        if is_headless:
            print("All done.")
        elif os.isatty(0):
            run_input_loop(banner, transcript)
        else:
            signal.pause()
    session_file.unlink()


def run_input_loop(banner, transcript):
    tty.setraw(0)
    border = "─" * os.get_terminal_size().columns
    rows, input_text = ["  " + "word " * (len(border) // 6)] * 99 + ["❯ go", f"  ⎿  {banner}"], ""
    while True:
        print("\x1b[2J\x1b[H" + "\r\n".join([*rows, "", border, f"❯ {input_text}", border]), flush=True)
        keys = os.read(0, 4096).decode()
        with (Path.home() / "keys").open("a") as file:
            print(time.time(), os.getpid(), keys == "\r", file=file)
        if keys == "\r" and input_text.startswith(LIMITED_PREFIX):
            reset_time = int(time.time()) + 2
            banner = f"Claude AI usage limit reached|{reset_time}"
            transcript.write(build_prompt(time.time(), input_text) + build_limit(time.time(), reset_time, banner))
            rows, input_text = [*rows, "", f"❯ {input_text}", f"  ⎿  {banner}"], ""
        elif keys == "\r":
            transcript.write(build_prompt(time.time(), input_text) + build_answer(time.time()))
            rows, input_text = [*rows, "", f"❯ {input_text}", "", "● All done."], ""
        else:
            input_text += keys.removeprefix("\x1b[200~").removesuffix("\x1b[201~")
