name: Long tests

on:
  schedule:
    - cron: '17 3 * * 6'
  workflow_dispatch:

permissions:
  contents: read

jobs:
  long:
    name: ${{ matrix.part }}
    strategy:
      fail-fast: false
      matrix:
        part: [asan, miri, fuzz, kill, seeds, slurm, openmpi, torch, mpi, guest, scaling]
    runs-on: ubuntu-latest
    timeout-minutes: 180
    # The same container as in the CI workflow, which gives the reasons. Slurm's cluster also mounts
    # a /proc of its own, which Docker's AppArmor profile forbids.
    container:
      image: rust:1.95-bookworm
      options: >-
        --cap-add SYS_ADMIN --cap-add NET_ADMIN --cap-add SYS_PTRACE
        --security-opt seccomp=unconfined --init --shm-size 2g
        ${{ matrix.part == 'slurm' && '--security-opt apparmor=unconfined' || '' }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # The checkout belongs to the runner's user.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: ci/test-long ${{ matrix.part }}
