"""The `demo` command's scenarios, and the fake Claude Code that they run."""
