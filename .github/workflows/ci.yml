name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"
  INSTA_UPDATE: "no"

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - name: Install Rust, Mesa, NVRTC and the linters
        run: |
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt \
            --target aarch64-apple-darwin
          sudo ci/install "$RUNNER_TEMP/tools"
          echo "$RUNNER_TEMP/tools/lint/bin" >> "$GITHUB_PATH"
          echo "LD_LIBRARY_PATH=$RUNNER_TEMP/tools/nvrtc/nvidia/cu13/lib" >> "$GITHUB_ENV"
      - run: ci/lint
      - run: ci/test
      - run: ci/mac
      - name: Keep the cases that failed
        if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: cases-linux
          path: layerdiff-cases/

  # No Mac has run this job yet.
  macos:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - name: Measure the adapter
        run: cargo run --locked -- backends --probe
      - name: Test on Metal
        run: cargo test --locked --no-fail-fast
        env:
          LAYERDIFF_REQUIRE: wgpu
          WGPU_BACKEND: metal
      - name: Keep the cases that failed
        if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: cases-macos
          path: layerdiff-cases/
