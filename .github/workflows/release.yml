# Builds the wheels for a tag, tries each on its own system, and keeps them as artifacts. It publishes nothing.
# This workflow has not run yet.
name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  package:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip wheel --no-deps --wheel-dir wheels ./harness/recorders/python
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-package
          path: wheels/
          if-no-files-found: error

  program:
    needs: package
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu }
          - { runner: macos-15, target: aarch64-apple-darwin }
          - { runner: windows-2025, target: x86_64-pc-windows-msvc }
    name: program (${{ matrix.target }})
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: PyO3/maturin-action@v1
        with:
          rust-toolchain: "1.95"
          target: ${{ matrix.target }}
          # On Linux it builds in a container with glibc 2.28, so that the wheel also runs on older systems.
          manylinux: 2_28
          args: --release --manifest-path harness/cli/Cargo.toml --out wheels
      - uses: actions/download-artifact@v4
        with:
          name: wheel-package
          path: package/
      - name: Judge a trace with the installed wheels
        shell: bash
        run: |
          python -m pip install wheels/*.whl package/*.whl
          cd "$RUNNER_TEMP"
          layerdiff record --backend cpu -o run.safetensors
          python -c "import layerdiff; print(layerdiff.verify('builtin', 'run.safetensors'))"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.target }}
          path: wheels/
          if-no-files-found: error
