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
        session: [lint, tests, test-torch-matrix]
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - run: sudo ci/install-labs
        if: matrix.session == 'tests'
      - run: ci/nox -s "$SESSION"
        env:
          SESSION: ${{ matrix.session }}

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
