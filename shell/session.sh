#!/bin/sh
# One session in a private tmux server, from both sides: the user's terminal and the pane. A shell waits on each side,
# as it takes a tenth of Python's memory. This text travels in $CLAUDE_RESTARTER_SCRIPT, so that it outlives an upgrade.
directory=$CLAUDE_RESTARTER_FOLDER
program=$CLAUDE_RESTARTER_TMUX
server=${CLAUDE_RESTARTER_SERVER:-$PPID} # The pane and tmux's jobs are its children. The terminal's side is told.
# shellcheck disable=SC2016
script='eval "$CLAUDE_RESTARTER_SCRIPT"'

become_tmux() { exec "$program" -u -T "$CLAUDE_RESTARTER_FEATURES" -S "$directory/tmux" -f "$CLAUDE_RESTARTER_CONFIG" "$@"; }
tmux() (become_tmux "$@")

# Calls a function of the package, with these arguments.
become_python() {
  code="import sys; sys.path.append(sys.argv[1]); import claude_restarter.${1%.*}; claude_restarter.$1(*sys.argv[2:])"
  shift
  exec "$CLAUDE_RESTARTER_PYTHON" -ESP -Xutf8 -c "$code" "$CLAUDE_RESTARTER_PACKAGES" "$@"
}

# shellcheck disable=SC3067
owns_directory() { [ ! -L "$directory" ] && [ -O "$directory" ]; }

# Since the start, a cleaner may have deleted the socket, and tmux may have been upgraded.
reconnect() {
  if ! { owns_directory && version=$(tmux display-message -p 'tmux #{version}') && [ "$version" = "$(tmux -V)" ]; }; then
    program=$(become_python launch.reconnect "$directory/tmux" "$server" "$program") || program=$CLAUDE_RESTARTER_TMUX
  fi 2>/dev/null
  owns_directory || program=false # Someone else may have made a directory of that name.
} 2>/dev/null

# Has each attached terminal leave tmux and run this step.
leave_for() { tmux detach-client -s claude -E "CLAUDE_RESTARTER_SERVER=$server; set -- $1; $script"; }

# The mark tells the monitor that the server did not go down under Claude Code. The monitor removes it, with the directory.
mark_closed() { owns_directory && true >"$directory/closed"; }

close() {
  trap '' HUP
  case $(tmux list-sessions -F x ';' kill-session -t =claude 2>/dev/null) in
    '' | x) owns_directory && rm -f "$directory/tmux" "$directory/error" && rmdir "$directory" 2>/dev/null ;;
    *) rm -f "$directory/error" ;; # Other sessions in this server are not ours to end.
  esac
}

show_pane() {
  words=$(tmux capture-pane -p -e -J -S "$1" -t %0 | LC_ALL=C sed 's/ *$//')
  [ -z "$words" ] || printf '%s\033[0m\n' "$words"
}

# Hands standard input to the clipboard of each attached terminal.
set_clipboard() {
  encoded=$(base64 | tr -d '\n')
  for terminal in $(tmux list-clients -F '#{client_tty}'); do printf '\033]52;c;%s\007' "$encoded" >"$terminal"; done
}

# Called with Claude Code's status, whenever it ends or is suspended.
settle() {
  reconnect
  if [ "$1" -gt 128 ] && kill -0 %% 2>/dev/null; then
    tmux set-hook -t claude client-attached 'wait-for -S back'
    # With no terminal attached, it waits for one all the same.
    { leave_for suspended || [ -z "$(tmux list-clients -t claude)" ]; } 2>/dev/null && tmux wait-for back
    tmux set-hook -u -t claude client-attached
    fg >/dev/null
    settle $?
  else
    mark_closed
    # The terminal's side shows the last words and then closes the session, which ends the sleep.
    [ -z "$(tmux list-clients -t claude)" ] || { leave_for "ended $1" && sleep 10; }
    close
  fi
}

# Apple's sh does not notice a child that stops.
shell=/bin/dash
[ -x $shell ] || shell=/bin/sh

case $1 in
  detach)
    become_tmux new-session -d -x 120 -y 40 -s claude -n claude $shell -c "$script" claude pane 2>"$directory/error"
    ;;
  serve)
    become_tmux -D
    ;;
  start)
    [ -t 0 ] || exec 0<&1 # Piped input reaches Claude Code with its other open files.
    # In the background, so that it can be ended when the launcher signals that tmux hangs.
    exec 9<&0
    become_tmux new-session -s claude -n claude $shell -c "$script" claude pane <&9 9<&- 2>"$directory/error" &
    exec 9<&-
    trap 'kill -s KILL $!' USR1
    wait $!
    status=$?
    [ -p "$directory/request" ] || exit $status
    [ -z "$CLAUDE_RESTARTER_SERVER" ] || kill -s KILL "$server" 2>/dev/null
    become_python launch.terminal.start_after_tmux_failure "$directory"
    ;;
  pane)
    set -m
    trap : INT QUIT
    trap '[ ! -t 0 ] || settle 130' EXIT # Where sh is bash, a job that dies of SIGINT ends the script.
    (become_python launch.private_server.run_pane_command "$directory")
    settle $?
    trap - EXIT
    ;;
  attach)
    become_tmux attach-session -t =claude
    ;;
  suspended)
    reconnect
    show_pane 0
    trap 'reconnect; mark_closed; close; exit 143' TERM
    kill -s TSTP 0
    # After `bg` it stops again, as Claude Code would.
    while [ -t 0 ] && [ "$(ps -o pgid= -p $$ | tr -d ' ')" != "$(ps -o tpgid= -p $$ | tr -d ' ')" ]; do kill -s STOP 0; done
    reconnect
    become_tmux attach-session -t =claude
    ;;
  copy)
    text=$(cat)
    reconnect
    printf %s "$text" | set_clipboard
    # For the terminals that have no such sequence. pbcopy goes by the locale, and clip.exe reads UTF-16.
    for copier in 'LC_ALL=en_US.UTF-8 pbcopy' wl-copy 'xclip -selection clipboard' 'iconv -f UTF-8 -t UTF-16LE | clip.exe'; do
      printf %s "$text" | eval "$copier" && break
    done >/dev/null 2>&1
    ;;
  relay)
    reconnect
    tmux save-buffer - | set_clipboard
    ;;
  detached)
    echo 'Claude Code keeps running. To return: claude-restarter attach'
    ;;
  ended)
    reconnect
    show_pane -
    close
    exit "$2"
    ;;
esac
