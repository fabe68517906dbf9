# shellcheck shell=bash
# Installs Debian packages.

# What the suite, its guest and the checks of ci/test need.
# shellcheck disable=SC2034  # The scripts that source this use it.
readonly suite_packages=(shellcheck libibverbs-dev ibverbs-providers libfabric-dev
    libpmix-dev pkgconf python3 mpich libmpich-dev openmpi-bin gdb valgrind
    qemu-system-x86 busybox-static cpio kmod iproute2 xz-utils)

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# install_packages NAME...
install_packages() {
    local installed
    installed=$(dpkg-query -W -f '${db:Status-Status}\n' "$@" 2>/dev/null | grep -cx installed) || true
    ((installed < $#)) || return 0
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}
