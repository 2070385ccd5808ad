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
        # Lines come from the object files, which is Cargo's default, or from a dSYM.
        debuginfo: [unpacked, packed]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    env:
      CARGO_PROFILE_RELEASE_SPLIT_DEBUGINFO: ${{ matrix.debuginfo }}
      LASTGASP_TEST_HOSTS: ${{ github.workspace }}/target/hosts
      LASTGASP_TEST_FIXTURES: ${{ github.workspace }}/target/release
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install stable --profile minimal && rustup default stable
      - run: >-
          cargo build --locked --release --features lastgasp/cli
          -p lastgasp -p victim -p crashy -p lastgasp-plugin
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
      - name: Install Erlang and Lean
        if: ${{ !cancelled() }}
        run: |
          brew install erlang@28 elan-init
          echo "$(brew --prefix erlang@28)/bin" >>"$GITHUB_PATH"
          elan default "$(cat examples/lean-tactic/lean-toolchain)"
          mkdir -p "$LASTGASP_TEST_HOSTS"
          ln -s "$(lean --print-prefix)" "$LASTGASP_TEST_HOSTS/lean"
      - name: Crash them
        if: ${{ !cancelled() }}
        run: |
          # The VM loads only a library whose name ends in .so.
          cp target/release/libcrashy.dylib target/release/libcrashy.so
          ln -s libcrashy.dylib.dSYM target/release/libcrashy.so.dSYM
          cargo test --locked --test real_hosts
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: reports-${{ matrix.runner }}-${{ matrix.debuginfo }}
          path: |
            ${{ runner.temp }}/reports
            ~/Library/Logs/DiagnosticReports
