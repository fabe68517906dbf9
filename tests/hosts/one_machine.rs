//! The ranks of one machine use the network only if they cannot share memory.

use matchwire::Match;
use procfs::process::{FDTarget, Process};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use super::lab::Hosts;
use crate::harness::{devices::can_run, *};

on_hosts! {
    ranks_in_other_user_namespaces: 1,
    ranks_of_other_users: 1,
    containers_that_hide_their_common_network: 1,
}

in_processes! {
    a_plain_job_has_no_tcp_socket: Job::of(2),
    a_rank_that_may_not_make_shared_memory_uses_loopback: Job::of(3).set("interface", "lo").after(forbid_memfd),
}

#[track_caller]
fn assert_runs_over_tcp(hosts: &Hosts, prefix: &str) {
    let ended = hosts.on(0, || hosts.job(2, prefix, &[]));
    assert!(ended.status.success() && ended.stdout.contains("over tcp on lo"), "{ended:?}");
}

/// They are one user beneath.
fn ranks_in_other_user_namespaces(hosts: &Hosts) {
    let ended = hosts.on(0, || hosts.job(2, "exec unshare --map-root-user", &[]));
    assert!(ended.status.success() && ended.stdout.contains("over shm"), "{ended:?}");
}

/// The other user may be unable to reach the command by its path.
fn ranks_of_other_users(hosts: &Hosts) {
    let has_users =
        std::fs::read_to_string("/proc/self/uid_map").unwrap().trim().ends_with("4294967295");
    if can_run("ranks_of_other_users", has_users, "root") {
        let prefix = r#"exec 9<"$0"; exec setpriv --reuid $((PMI_RANK * 65534)) sh -c 'exec /proc/self/fd/9 "$@"'"#;
        assert_runs_over_tcp(hosts, prefix);
    }
}

fn containers_that_hide_their_common_network(hosts: &Hosts) {
    let prefix = r#"exec unshare --mount sh -ec 'echo $PMI_RANK >/run/id$PMI_RANK
        mount --bind /run/id$PMI_RANK /proc/sys/kernel/random/boot_id; exec "$0" "$@"'"#;
    assert_runs_over_tcp(hosts, prefix);
}

fn own_tcp_sockets() -> Vec<procfs::net::TcpNetEntry> {
    let me = Process::myself().unwrap();
    let files = Vec::from_iter(me.fd().unwrap().flatten().map(|file| file.target));
    let mut all = [me.tcp().unwrap(), me.tcp6().unwrap_or_default()].concat();
    all.retain(|socket| files.contains(&FDTarget::Socket(socket.inode)));
    all
}

fn a_plain_job_has_no_tcp_socket(mut r: Rank) {
    r.barrier();
    assert!(own_tcp_sockets().is_empty());
}

fn forbid_memfd(rank: usize) {
    if rank == 2 {
        let filter = SeccompFilter::new(
            [(nix::libc::SYS_memfd_create, vec![])].into(),
            SeccompAction::Allow,
            SeccompAction::Errno(nix::libc::EPERM as u32),
            std::env::consts::ARCH.try_into().unwrap(),
        );
        seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
    }
}

fn a_rank_that_may_not_make_shared_memory_uses_loopback(mut r: Rank) {
    r.barrier();
    let first = r.world.peer(0);
    if r.rank == 0 {
        r.expect(Match::tag(1), LONG, 1);
        r.expect(Match::tag(1), LONG, 1);
    } else {
        assert_eq!(r.ep.provider(first), Some(if r.rank == 1 { "shm" } else { "tcp" }));
        r.ep.send(first, 1, &pattern(LONG, 1)).unwrap();
    }
    assert!(own_tcp_sockets().iter().all(|socket| socket.local_address.ip().is_loopback()));
    r.barrier();
}
