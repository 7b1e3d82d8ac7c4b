import sys
sys.path = [directory for directory in sys.path if directory != sys.argv[1]]
import os, signal, time
print("claude-restarter: is broken or gone, so this session is not watched; install it again", file=sys.stderr)
del os.environ["CLAUDE_RESTARTER_LC_CTYPE"]
for number in signal.SIGPIPE, signal.SIGXFSZ: signal.signal(number, signal.SIG_DFL)
if os.isatty(1) and os.isatty(2): time.sleep(3)
try: os.execvp(sys.argv[3], sys.argv[3:])
except OSError as error: sys.exit(f"{sys.argv[3]}: {error.strerror}")
