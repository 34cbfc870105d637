name: release

on:
  push:
    tags: ["v*"]

permissions: {}

concurrency:
  group: release

jobs:
  checks:
    uses: ./.github/workflows/change.yml # zizmor: ignore[self-repository] actionlint rejects `$/`
    permissions:
      contents: read

  build:
    name: build and test every file
    runs-on: ubuntu-latest
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - run: ci/prepare-runner
      - run: sudo ci/install-labs release
      - run: ci/nox -s release
      - uses: actions/upload-artifact@ea165f8d65b6e75b540449e92b4886f43607fa02 # v4.6.2
        with:
          name: dist
          path: dist
          if-no-files-found: error

  publish:
    name: publish
    needs: [checks, build]
    # Off until a maintainer sets this variable: see docs/releasing.md.
    if: vars.PUBLISH == 'true'
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write # for trusted publishing, and to sign the attestations
    steps:
      - uses: actions/download-artifact@d3f86a106a0bac45b974a628896c90dbdf5c8093 # v4.3.0
        with:
          name: dist
          path: dist
      - run: sha256sum --check --strict SHA256SUMS && rm SHA256SUMS
        working-directory: dist
      # Its requirements/runtime.txt has packaging==26.2 readme-renderer==44.0 twine==7.0.0
      - uses: pypa/gh-action-pypi-publish@dc37677b2e1c63e2034f94d8a5b11f265b73ba33 # v1.14.2
        with:
          attestations: true
          # The static libraries carry upstream's version, which most releases do not change.
          skip-existing: true
