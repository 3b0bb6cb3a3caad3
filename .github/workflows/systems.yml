# The tests that `make test-windows` emulates, and `make test-arm` in part, on the real systems.
name: systems

on: [push, pull_request, workflow_dispatch]

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    env:
      TILERY_NUM_THREADS: 3
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install ".[test]"
      - run: python -m pytest -q @tests/portable.txt
      - run: python tests/fuzz.py run cpu --count 500
