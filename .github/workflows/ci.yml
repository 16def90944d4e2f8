name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.command }} (Python ${{ matrix.python }})
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11"]
        command:
          - ci/lint
          - ci/notebooks
          - ci/demo
          - ci/test
          # In parts, since the whole tier takes more memory than a runner has.
          - XLA_FLAGS= ci/test -m slow tests/functions tests/random
          - XLA_FLAGS= ci/test -m slow tests/solvers
          - XLA_FLAGS= ci/test -m slow --ignore tests/functions --ignore tests/random --ignore tests/solvers
        # The oldest of everything, the middle of the range, and the newest Python.
        include:
          - python: "3.10"
            command: XLA_FLAGS= TENSORFLOW=2.16 KERAS=3.2.0 ci/test -m every_release
          - python: "3.12"
            command: XLA_FLAGS= TENSORFLOW=2.19 ci/test -m every_release
          - python: "3.14"
            command: XLA_FLAGS= ci/test -m every_release
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: ${{ matrix.command }}
