# shellcheck shell=sh
# The mod's listener: copies the monitor's commands from a FIFO in the directory $1 to standard output.
# It also deletes the readings in the directory $2 that are older than `quota.RETENTION_SECONDS`.
# The FIFO is named after the parent, which is Claude Code. Its start time tells PID namespaces apart on Linux.

directory=$1 readings_directory=$2 start_ticks=
if [ -r "/proc/$PPID/stat" ] && read -r stat <"/proc/$PPID/stat"; then
    # shellcheck disable=SC2086
    set -- ${stat##*) }
    start_ticks=${20}
fi
pipe=$directory/$PPID@$start_ticks.$$.pipe
PATH=$PATH:/usr/bin:/bin

umask 077
[ -d "$directory" ] || mkdir -p "$directory"
[ -p "$pipe" ] || mkfifo "$pipe" || exit
find "$readings_directory" -type f -mtime +7 -delete 2>/dev/null # No monitor or command has imported them.
trap '' INT QUIT
cat <>"$pipe" &
relay_pid=$!

# A Claude Code that is killed does not end its children. Standard output is a socket, which then reaches end of file.
{
    read -r _ <&1
    exec >/dev/null 2>&1
    for delay in 1 3 10 60; do # It is a zombie until its own parent has noticed.
        sleep "$delay"
        kill -0 "$PPID" || { kill "$relay_pid"; break; }
    done
} &
guard_pid=$!

trap 'rm -f "$pipe"; kill "$relay_pid" "$guard_pid" 2>/dev/null' EXIT
trap exit HUP TERM PIPE # The shell reports a killed `cat` to a standard error that may have no reader.
wait "$relay_pid"
