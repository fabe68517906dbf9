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
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    # ci/test expects Debian and root, and ci/rxe-vm boots Debian's kernel. It needs no KVM.
    container:
      # The minimum version of Rust, as in Cargo.toml.
      image: rust:1.95-bookworm
      # The tests make network namespaces, attach gdb, install seccomp filters of their own and
      # leave orphans to be reaped. libfabric's `shm` needs room in /dev/shm.
      options: >-
        --cap-add SYS_ADMIN --cap-add NET_ADMIN --cap-add SYS_PTRACE
        --security-opt seccomp=unconfined --init --shm-size 2g
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # The checkout belongs to the runner's user.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: ci/test
