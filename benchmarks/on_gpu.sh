#!/usr/bin/env bash
# The main comparison and the GPU tests, the most valuable first, within TIME_LIMIT seconds (default 540).
# Needs torch, Triton, pytest and pytest-xdist, and as the peer vLLM or humming-kernels. Nothing has to be installed
# from here. Each result is written as it comes; docs/dev/performance.md describes the files.
#
#   benchmarks/on_gpu.sh [FOLDER FOR RESULTS] [OPTIONS OF `vllm-kimi bench`]
set -uo pipefail
cd "$(dirname "$0")/.." || exit
results=${1:-benchmarks/results}
options=("${@:2}")
limit=${TIME_LIMIT:-540}
export PYTHONUNBUFFERED=1

if ! [[ $limit =~ ^[1-9][0-9]*$ ]]; then
    echo "TIME_LIMIT is a number of seconds, not '$limit'." >&2
    exit 2
fi

# Without a GPU every test would be skipped, which looks like success.
machine=$(python3 -m benchmarks.machine) || exit
mkdir -p "$results" || exit
rm -f "$results"/{main.json,tests.jsonl,bench.log,tests.log}
echo "$machine" | tee "$results/summary.txt"

# `timeout` leaves this process group, so a signal has to be passed on.
trap 'kill $(jobs -p) 2>/dev/null; wait; exit 130' INT TERM HUP
failed=0

# Seconds until PERCENT of the limit is spent. What one step leaves goes to the next.
seconds_until() { echo $((limit * $1 / 100 - SECONDS)); }

# step NAME LOG PERCENT COMMAND...
step() {
    local name=$1 log=$2 seconds status=124 start=$SECONDS
    seconds=$(seconds_until "$3")
    if ((seconds > 0)); then
        timeout --kill-after=5 "$seconds" "${@:4}" > >(tee -ia "$results/$log") 2>&1 &
        wait $!
        status=$?
    fi
    local outcome="status $status"
    ((status == 124)) && outcome="out of time"
    ((status)) && failed=1
    echo "$name: $outcome, after $((SECONDS - start)) s" | tee -a "$results/summary.txt"
}

# bench NAME PERCENT OPTIONS...
bench() {
    # It starts no new work in its last 15 seconds, so that the case in hand gets written.
    local seconds=$(($(seconds_until "$2") - 15))
    step "$1" bench.log "$2" python3 -m vllm_kimi_plugin.cli.main bench --routing uniform --resume \
        --output "$results/main.json" --seconds $((seconds > 0 ? seconds : 1)) "${@:3}" "${options[@]}"
}

# Timing needs the GPU to itself, so only the tests run side by side. More than 12 would not fit 80 GB.
bench "K2 at 8,192 and 16 tokens" 25 --model k2-tp8 --tokens 8192 16 --backend w4a8 adaptive
step "GPU tests" tests.log 65 python3 -m pytest tests/gpu -n logical --maxprocesses=12 --maxschedchunk=1 \
    -q --tb=short -p no:cacheprovider -p tests.gpu.results --results="$results/tests.jsonl"
bench "The other cases" 98 --model k2-tp8 v4-tp8 k3-tp8 --tokens 8192 16 256 1 --backend w4a8 adaptive w4a16

echo "The results are in $results."
exit $failed
