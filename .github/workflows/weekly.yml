name: Newest vLLM

on:
  schedule:
    - cron: "43 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.14"
      - name: Make room for vLLM and its CUDA wheels
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: python -m pip install uv
      - run: .ci/other-vllm vllm 3.14
