"""The implementations of `Backend`: a tmux pane, the plugin's hook, and a headless child process."""
