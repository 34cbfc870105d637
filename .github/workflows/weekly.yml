# What is too slow for each change. The full matrix asks the index for its newest torch, so a new
# release is tried within a week.
name: weekly

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions: {}

jobs:
  table:
    name: the audit knows every torch
    runs-on: ubuntu-latest
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - run: ci/nox -s torch-table -- --check

  matrix:
    name: every torch
    runs-on: ubuntu-latest
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - run: ci/prepare-runner
      - run: ci/nox -s test-torch-matrix -- --full --pytest-args="-n 3 --dist loadfile"
      - uses: actions/upload-artifact@ea165f8d65b6e75b540449e92b4886f43607fa02 # v4.6.2
        if: always()
        with:
          name: matrix
          path: reports/matrix

  slow:
    name: ${{ matrix.session }}
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        session: [projects, memcheck, release]
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - run: ci/prepare-runner
      - run: sudo ci/install-labs release
      - run: ci/nox -s "$SESSION"
        env:
          SESSION: ${{ matrix.session }}

  minimal-root:
    name: the README's commands, with only Python
    runs-on: ubuntu-latest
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
      - run: ci/nox -s minimal-root

  # These make network namespaces, so they run as root.
  as-root:
    name: ${{ matrix.session }} ${{ matrix.arguments }}
    runs-on: ubuntu-latest
    container:
      image: python:3.12-bookworm # zizmor: ignore[unpinned-images] it publishes nothing
      options: --privileged
    strategy:
      fail-fast: false
      matrix:
        include:
          - { session: soak, arguments: --seconds=1200 }
          - { session: soak, arguments: --durability }
          - { session: frameworks, arguments: vllm-0.36 }
          - { session: frameworks, arguments: vllm-0.35 }
          - { session: frameworks, arguments: vllm-0.32 }
          - { session: frameworks, arguments: verl }
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - run: ci/install-labs
      - run: ci/nox -s "$SESSION" -- "$ARGUMENTS"
        env:
          SESSION: ${{ matrix.session }}
          ARGUMENTS: ${{ matrix.arguments }}
