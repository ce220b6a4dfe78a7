name: Tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-24.04
    # The formatter's and the linter's verdicts depend on their versions, which are Debian 12's.
    container: python:3.11-bookworm
    timeout-minutes: 90
    strategy:
      fail-fast: false
      # Each Python environment takes gigabytes, so they get a runner each. The weekly run has no
      # pins, so that a new release of a framework fails here before it fails for a user.
      matrix:
        command: >-
          ${{ fromJSON(github.event_name == 'schedule' && '["test latest"]' ||
          '["lint", "test cpp nvrtc python julia sanitizers arm", "test oldest", "test newest"]') }}
    steps:
      - uses: actions/checkout@v7
      - uses: mamba-org/setup-micromamba@v3
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: git config --global --add safe.directory "$PWD"
      - run: scripts/${{ matrix.command }}
