# What `run` sends to each worker's sh. It holds the job until told to start, and stops it unless told not to.
#
# connection.py puts the job's variables and arguments before it, and sets:
#   mark     starts each report: "ready", "exit STATUS" or "stopped", "left PIDS", and "end" on both streams
#   tag      a large random number, which tells the job's processes from all others
#   grace    seconds from SIGTERM to SIGKILL
#   silence  seconds without an order, after which the connection has dropped
# Orders follow on standard input: an empty line starts the job, "." is a heartbeat, and "d" says that the
# job is done on every worker. Anything else stops it: the end of input, or silence.

for program in awk cat dd grep setsid sleep timeout; do
    command -v $program >/dev/null || { echo "This worker has no $program. Install it." >&2; exit 127; }
done
exec 3>&2 2>/dev/null  # keeps the shell's own "Terminated" out of the job's output

# Prints the job's live processes, run_job first: this shell's children, those with the tag, those found last
# time, and all under them. A process group would not do: torchrun starts each worker in a session of its own.
find_processes() {
    tagged=$(grep -l "file locks  *$tag " /proc/[0-9]*/limits)
    cat /proc/[0-9]*/stat | awk -v shell=$$ -v self="$self" -v known="$processes $(echo $tagged)" '
        function under(pid, roots,    depth) {
            for (depth = 0; pid > 1 && depth < 1000; depth++) { if (pid in roots) return 1; pid = parent[pid] }
            return 0
        }
        BEGIN { count = split(known, words, /[^0-9]+/); while (count) job[words[count--]]; job[shell]; ours[self] }
        {
            pid = $1; sub(/.*\) /, ""); parent[pid] = $2
            if ($1 != "Z" || $18 > 1) live[pid]  # a zombie whose other threads run still holds its chip
        }
        END {
            for (pid in live)
                if (pid != shell && under(pid, job) && !under(pid, ours))
                    found = parent[pid] == shell ? " " pid found : found " " pid
            print found
        }'
}

# Waits up to $1 seconds for the job to end, sending it signal $2 meanwhile.
wait_for_processes() {
    deadline=$(($(uptime_now) + $1))
    while [ "$processes" ] && [ "$(uptime_now)" -le $deadline ]; do
        kill -s "$2" $processes
        sleep 0.2
        processes=$(find_processes)
    done
}

uptime_now() { IFS=. read -r seconds _ </proc/uptime; echo "$seconds"; }

# It writes nothing until the job is dead, since a job's unread output may have filled the pipe.
stop_job() {
    read -r self _ </proc/self/stat
    processes=
    processes=$(find_processes)
    kill -s TERM $processes
    wait_for_processes "$grace" CONT  # a stopped process would not act on SIGTERM
    wait_for_processes 5 KILL         # one that is stuck in a driver survives even this
    [ -z "$processes" ] || echo "$mark left$processes" >&3
}

follow_orders() {
    trap '' HUP INT PIPE TERM  # it must outlast the job, even as the host shuts down
    read -r _ || return
    echo
    while order=$(timeout -s KILL "$silence" dd bs=1 count=1) && [ "$order" = . ]; do :; done
    [ "$order" = d ] || stop_job
}

run_job() {
    stopped=
    trap stopped=stopped HUP INT TERM  # by stop_job or a shutdown; the job may still exit with 0
    echo "$mark ready" >&3
    read -r _ || return
    # The tag is the limit on file locks, which Linux has ignored since 2.4.25. Unlike a variable, it is still
    # there after a process has cleared its environment or set its title. dash has another flag for it.
    ulimit -S -x "$tag" || ulimit -S -w "$tag"
    # Without a terminal Python would hold back its output, and lose it in a preemption.
    export PYTHONUNBUFFERED="${PYTHONUNBUFFERED-1}"
    (exec setsid "$@" </dev/null 2>&3 3>&-)  # its own process group, so that its `kill 0` spares this shell
    echo "$mark ${stopped:-exit $?}" >&3
}

# In a pipeline neither side is in the background, where the job would inherit an ignored SIGINT.
trap : HUP INT TERM
{ follow_orders | run_job "$@"; echo "$mark end"; echo "$mark end" >&3; exit; }
