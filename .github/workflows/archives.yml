# Builds the archives for people who have no Rust, and crashes a program with each on its own system.
# It publishes nothing: the archives are the run's artifact.
name: Archives

on:
  push:
    tags: ['v*']
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install stable --profile minimal && rustup default stable
      - run: scripts/setup archives
      - run: scripts/build-archives
      - uses: actions/upload-artifact@v4
        with:
          name: archives
          path: target/archives
          compression-level: 0
          if-no-files-found: error

  check:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: x86_64-unknown-linux-gnu, runner: ubuntu-24.04, image: quay.io/pypa/manylinux2014_x86_64 }
          - { target: aarch64-unknown-linux-gnu, runner: ubuntu-24.04-arm, image: quay.io/pypa/manylinux2014_aarch64 }
          - { target: x86_64-unknown-linux-musl, runner: ubuntu-24.04, image: quay.io/pypa/musllinux_1_2_x86_64 }
          - { target: aarch64-unknown-linux-musl, runner: ubuntu-24.04-arm, image: quay.io/pypa/musllinux_1_2_aarch64 }
          - { target: x86_64-apple-darwin, runner: macos-15-intel }
          - { target: aarch64-apple-darwin, runner: macos-15 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 15
    env:
      TARGET: ${{ matrix.target }}
      IMAGE: ${{ matrix.image }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: archives
          path: archives
      - run: shasum -a 256 -c SHA256SUMS
        working-directory: archives
      - if: ${{ matrix.image }}
        run: docker run --rm -v "$PWD:/w" -w /w "$IMAGE" scripts/check-archive archives/lastgasp-*-"$TARGET".tar.gz
      - if: ${{ !matrix.image }}
        run: scripts/check-archive archives/lastgasp-*-"$TARGET".tar.gz
