name: change

on:
  pull_request:
  push:
    branches: [main]
  workflow_call:

permissions: {}

jobs:
  check:
    name: ${{ matrix.session }}
    runs-on: ubuntu-latest
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        session: [lint, tests, slow]
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - run: ci/prepare-runner
      - run: sudo ci/install-labs
        if: matrix.session == 'slow'
      - run: ci/nox -s "$SESSION"
        env:
          SESSION: ${{ matrix.session }}

  # A job for each default cell, since a runner's disk cannot hold them all.
  matrix:
    name: torch ${{ matrix.cells }}
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        cells:
          - none/3.10
          - none/3.15
          - 2.0/3.10,2.14/3.13 # together, for the tests that mix two torches
          - 2.4/3.11
          - 2.7/3.12
          - 2.10/3.14
          - pypi/3.13
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - run: ci/prepare-runner
      - run: ci/nox -s test-torch-matrix -- --torch "$CELLS"
        env:
          CELLS: ${{ matrix.cells }}

  labs:
    name: labs
    runs-on: ubuntu-latest
    # The labs make network namespaces, and the RDMA lab boots Debian's kernel.
    container:
      image: python:3.12-bookworm # zizmor: ignore[unpinned-images] it publishes nothing
      options: --privileged
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - run: ci/install-labs
      - run: ci/nox -s labs
      - run: ci/nox -s soak -- --seconds 60
