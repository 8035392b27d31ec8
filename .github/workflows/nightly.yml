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
      - run: uv run tests/run -m slow --durations=15
