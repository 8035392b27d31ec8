#!/usr/bin/env bash
# The GPU tests, then the main comparison, in under 8 minutes.
# Needs torch, Triton and pytest, and as the peer vLLM or humming-kernels. Nothing has to be installed from here.
#
#   benchmarks/on_gpu.sh [FOLDER FOR RESULTS] [OPTIONS OF `vllm-kimi bench`]
set -uo pipefail
cd "$(dirname "$0")/.."
results=${1:-benchmarks/results}
mkdir -p "$results"

# Compiling takes most of the tests' time, so six processes share them.
python3 -m pytest tests/gpu --collect-only -q | grep '::' |
    timeout 210 xargs -d '\n' -P 6 -n 8 python3 -m pytest -q --tb=short -p no:cacheprovider
tests=$?

timeout 255 python3 -m vllm_kimi_plugin.cli.main bench --model k2-tp8 v4-tp8 k3-tp8 --routing uniform \
    --tokens 1 16 256 8192 --seconds 215 --output "$results/main.json" "${@:2}"
bench=$?

echo "GPU tests: status $tests. Benchmark: status $bench, results in $results/main.json."
exit $((tests || bench))
