name: test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # weekly, to catch breakage from new releases of dependencies

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.name }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: all environments on the minimum Python, with the minimum dependency versions
            python: "3.11"
            command: .ci/run
          - name: all environments on Python 3.13
            python: "3.13"
            command: .ci/run
          - name: the newest Python and libraries
            python: "3.x"
            command: ./run test -e newest,latest_torch
    env:
      # PyPI's torch brings gigabytes of CUDA libraries, and four environments would fill the disk.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: ${{ matrix.command }}
