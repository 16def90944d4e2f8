name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.command }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        command:
          - ci/lint
          - ci/notebooks
          - ci/demo
          - ci/test
          - XLA_FLAGS= ci/test -m slow
          - XLA_FLAGS= TENSORFLOW=2.16 ci/test -m every_release
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: ${{ matrix.command }}
