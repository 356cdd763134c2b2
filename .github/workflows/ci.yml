name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      # The last version becomes `python3`; the other stays on the path as `python3.15`.
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.15
            3.14
      - run: .ci/run
