# Crashes real processes on both kinds of Mac. The other tests need Linux, and .ci/run has them.
name: macOS

on: [push, pull_request, workflow_dispatch]

permissions:
  contents: read

jobs:
  crashes:
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-15, macos-15-intel]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    env:
      # Files, lines and inlined calls come from a dSYM.
      CARGO_PROFILE_RELEASE_SPLIT_DEBUGINFO: packed
      LASTGASP_TEST_FIXTURES: ${{ github.workspace }}/target/release
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install stable --profile minimal && rustup default stable
      - run: cargo build --locked --release -p victim -p lastgasp --features lastgasp/cli
      - run: cargo test --locked --test portable
      # The rest of this file uses a C host that needs Linux.
      - run: >-
          cargo test --locked --test crashes --
          in_an_executable a_caught_panic annotations_keep the_environment bad_settings
        if: ${{ !cancelled() }}
      - name: Read a report from its minidump alone
        if: ${{ !cancelled() }}
        env:
          LASTGASP_DIR: ${{ runner.temp }}/reports
        run: |
          target/release/victim init null_write || test $? = 139
          cp "$LASTGASP_DIR"/*/crash.dmp alone.dmp
          target/release/lastgasp show alone.dmp | grep store_cell
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: reports-${{ matrix.runner }}
          path: |
            ${{ runner.temp }}/reports
            ~/Library/Logs/DiagnosticReports
