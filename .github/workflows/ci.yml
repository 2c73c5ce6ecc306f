# All of CI is in .ci/run, so that it runs the same anywhere. This file has never been run on GitHub.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0  # The quick start installs from a clone of this checkout.
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          # The newest jax needs 3.13, and everything else runs on 3.11.
          python-version: |
            3.13
            3.11
      - run: .ci/run
        env:
          PYTHON: python3.11
