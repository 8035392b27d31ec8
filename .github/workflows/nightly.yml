name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  slow:
    runs-on: ubuntu-24.04
    timeout-minutes: 150
    env:
      OMP_NUM_THREADS: "1"
    strategy:
      fail-fast: false
      # Side by side, as `tests/run` has them, the suites need more memory than a runner has.
      matrix:
        suite:
          - tests
          - tests/compiled --numprocesses=2 --dist=worksteal
          - tests/engine/checkpoints tests/engine/serving
          - tests/engine --ignore=tests/engine/checkpoints --ignore=tests/engine/serving
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for vLLM, its CUDA wheels and the Granite checkpoints
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: python -m pip install uv
      - run: uv run pytest ${{ matrix.suite }} -m slow -rs --durations=15
