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
    # The scripts install Debian's packages. Ubuntu's chromium is a snap, and has SwiftShader elsewhere.
    container: rust:1.95-bookworm
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: lint, script: ci/lint }
          - { name: test, script: ci/test }
          - { name: swiftshader, script: ci/swiftshader }
          - { name: arm, script: ci/cross arm, target: aarch64-unknown-linux-gnu }
          - { name: mac, script: ci/cross mac, target: aarch64-apple-darwin }
          - { name: windows, script: ci/cross windows, target: x86_64-pc-windows-msvc }
    name: linux (${{ matrix.name }})
    steps:
      - uses: actions/checkout@v4
      - name: Install Rust and the tools
        run: |
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt \
            --target "${{ matrix.target || 'x86_64-unknown-linux-gnu' }}"
          ci/install "$RUNNER_TEMP/tools"
          echo "$RUNNER_TEMP/tools/lint/bin" >> "$GITHUB_PATH"
          echo "LD_LIBRARY_PATH=$RUNNER_TEMP/tools/nvrtc/nvidia/cu13/lib" >> "$GITHUB_ENV"
      - run: ${{ matrix.script }}
      - name: Keep the cases that failed
        if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: cases-${{ matrix.name }}
          path: layerdiff-cases/
          if-no-files-found: ignore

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
