name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    name: ${{ matrix.name }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: Lint, docs and tests
            python: "3.11"
            command: bash .ci/run
          # The newest for which every extra has wheels. h5py, which Minari needs, has none for 3.15.
          - name: Tests on the newest Python
            python: "3.14"
            command: make test
          - name: Tests at the lower bounds
            python: "3.11"
            command: make test-lowest
    env:
      # The runners have no GPU, and torch's default build is several GB.
      TORCH_INSTALL: uv pip install --torch-backend cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pipx install uv
      - run: ${{ matrix.command }}
