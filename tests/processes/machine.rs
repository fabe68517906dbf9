//! Shortages, sandboxes, crowded cores, forks and stopped processes.

use std::time::Duration;

use matchwire::{ErrorKind, Fresh, Layout, Match, Op};
use nix::libc;
use procfs::process::Process;
use rustix::{
    process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit},
    thread::{
        CapabilitySet, CapabilitySets, CpuSet, sched_getaffinity, sched_setaffinity,
        set_capabilities,
    },
};

use crate::{
    contract::traffic::random_traffic_keeps_its_order_and_its_bytes as random_traffic,
    harness::{processes::eventually, *},
};

in_processes! {
    a_message_beyond_four_gibibytes_arrives_with_its_tail: Job::of(2),
    shared_memory_has_no_name_in_any_file_system: Job::of(2),
    running_out_of_memory_is_an_error_and_the_endpoint_goes_on: Job::of(2),
    a_handshake_that_runs_out_of_descriptors_fails_on_both_sides: Job::of(12),
    an_arena_that_cannot_be_mapped_is_sent_in_frames: Job::of(2),
    a_rank_without_membarrier_sleeps_too: Job::of(2).after(|_| forbid_on_even_ranks(0)),
    many_ranks_on_a_machine_sleep_without_interrupting_each_other: Job::of(9).after(|_| die_of_membarrier()),
    forbidden_system_calls_are_done_without: Job::of(3).after(forbid_on_even_ranks),
    eight_ranks_on_one_core_pass_barriers: Job::of(8).after(crowd),
    a_blocked_rank_sleeps_until_it_is_sent_something: Job::of(2),
    many_idle_lanes_are_parked_and_heard_again: Job::of(8),
    stalled_peers_do_not_hold_up_the_staging_memory: Job::of(7),
    a_forked_child_neither_speaks_for_its_parent_nor_hides_its_death: Job::of(2).losing(1),
    greetings_wait_while_too_many_descriptors_are_in_flight: Job::of(2).after(drop_privileges),
    a_stopped_peer_is_not_dead: Job::of(2),
}

fn a_message_beyond_four_gibibytes_arrives_with_its_tail(mut r: Rank) {
    const LEN: usize = (4 << 30) + 4099;
    let marks = [0, (2 << 30) - 1, 2 << 30, (4 << 30) - 1, 4 << 30, LEN - 1];
    if r.rank == 0 {
        let mut source = vec![0u8; LEN];
        (1..).zip(marks).for_each(|(mark, at)| source[at] = mark);
        return r.ep.send(r.other, 1, &source).unwrap();
    }
    let (mut sink, envelope) = r.ep.recv_vec::<u8>(r.from(1)).unwrap();
    assert_eq!(
        (envelope.len(), marks.map(|at| std::mem::take(&mut sink[at]))),
        (LEN, [1, 2, 3, 4, 5, 6])
    );
    assert!(sink.chunks(4096).all(|page| page == &[0; 4096][..page.len()]));
}

fn shared_memory_has_no_name_in_any_file_system(mut r: Rank) {
    let (source, mut sink) = (r.ep.alloc(8 << 20).unwrap(), r.ep.alloc(8 << 20).unwrap());
    r.ep.send_recv(Op::send(r.other, 1, &source), Op::recv(r.from(1), &mut sink)).unwrap();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    // A peer that has left takes its mappings with it.
    r.barrier();
    let shared: Vec<_> = maps.lines().filter(|line| line.contains(" rw-s ")).collect();
    assert!(
        shared.len() >= 4 && shared.iter().all(|line| line.contains("/memfd:matchwire")),
        "{shared:#?}"
    );
}

/// Runs `body` with only so much more of a resource than is in use.
fn limited<T>(resource: Resource, current: u64, body: impl FnOnce() -> T) -> T {
    let before = getrlimit(resource);
    setrlimit(resource, Rlimit { current: Some(current), ..before }).unwrap();
    let value = body();
    setrlimit(resource, before).unwrap();
    value
}

fn address_space() -> u64 {
    Process::myself().unwrap().stat().unwrap().vsize
}

fn running_out_of_memory_is_an_error_and_the_endpoint_goes_on(mut r: Rank) {
    for len in [1 << 45, usize::MAX] {
        assert_eq!(kind_of(r.ep.alloc(len)), ErrorKind::System);
    }
    let huge = Layout::strided::<u8>(0, 4096, &[(1 << 20, 0)]).unwrap();
    let send = r.ep.post(Op::send(r.other, 1, huge.over(vec![0u8; 4096]))).unwrap();
    r.barrier();
    limited(Resource::As, address_space() + (64 << 20), || {
        for error in [
            r.ep.alloc(1 << 30).unwrap_err(),
            r.ep.run(Op::recv(r.from(1), Fresh::<u8>::new())).0.unwrap_err(),
        ] {
            assert!(
                error.kind() == ErrorKind::System && error.to_string().contains("ulimit -v"),
                "{error}"
            );
        }
    });
    r.ep.wait(send).unwrap().result().unwrap();
    r.barrier();
}

fn descriptors() -> usize {
    Process::myself().unwrap().fd_count().unwrap()
}

/// Lowers the hard limit too, for good, since the library would raise the soft one.
fn limit_descriptors(count: u64) {
    setrlimit(Resource::Nofile, Rlimit { current: Some(count), maximum: Some(count) }).unwrap();
}

/// Takes every descriptor under a low limit but `spare`.
fn with_spare_descriptors<T>(spare: usize, body: impl FnOnce() -> T) -> T {
    limit_descriptors(100);
    let mut hoard: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
    hoard.truncate(hoard.len() - spare);
    body()
}

/// Rank 0 meets each of the others with a different number to spare, as caller or as callee.
fn a_handshake_that_runs_out_of_descriptors_fails_on_both_sides(mut r: Rank) {
    let shake = |r: &mut Rank, peer: usize, calls: bool, n: usize| {
        let peer = r.world.peer(peer);
        if !calls {
            r.stage.await_flag(&format!("called-{n}"));
        }
        let outcome = r.ep.send(peer, 1, &NOTHING);
        r.stage.raise(&format!("called-{n}"));
        outcome.and_then(|()| r.ep.recv(Match::tag(1).from(peer), &mut [0u8; 0]).map(drop))
    };
    if r.rank != 0 {
        let n = r.rank;
        r.stage.await_flag(&format!("turn-{n}"));
        let outcome = shake(&mut r, 0, n.is_multiple_of(2), n);
        assert!(
            outcome
                .as_ref()
                .err()
                .is_none_or(|error| n % 2 == 1 || error.to_string().contains("ulimit -n")),
            "{outcome:?}"
        );
        r.stage.raise(&format!("ended-{n}-{}", outcome.is_ok()));
        if outcome.is_ok() {
            r.stage.await_flag("finished");
        }
        return;
    }
    let (before, mut failures) = (descriptors(), 0);
    for n in 1..12 {
        let peer = r.world.peer(n);
        let first = if n % 2 == 0 {
            with_spare_descriptors(n / 2 - 1, || {
                r.stage.raise(&format!("turn-{n}"));
                r.stage.await_flag(&format!("called-{n}"));
            });
            Ok(())
        } else {
            r.stage.raise(&format!("turn-{n}"));
            with_spare_descriptors(n / 2, || r.ep.send(peer, 2, &NOTHING))
        };
        assert!(
            first.as_ref().err().is_none_or(|error| error.to_string().contains("ulimit -n")),
            "{first:?}"
        );
        let outcome = shake(&mut r, n, n % 2 == 1, n);
        while !r.stage.is_raised(&format!("ended-{n}-{}", outcome.is_ok())) {
            assert!(!r.stage.is_raised(&format!("ended-{n}-{}", outcome.is_err())));
            r.ep.progress();
            r.stage.pause();
        }
        failures += usize::from(outcome.is_err());
        r.ep.disconnect(peer).unwrap();
    }
    assert!((6..11).contains(&failures), "{failures}");
    eventually(|| (descriptors() == before).then_some(()));
    r.stage.raise("finished");
}

fn an_arena_that_cannot_be_mapped_is_sent_in_frames(mut r: Rank) {
    r.barrier();
    if r.rank == 0 {
        let source = r.registered(&pattern(LONG, 1));
        r.ep.send(r.other, 1, &source).unwrap();
    } else {
        with_spare_descriptors(0, || r.expect(r.from(1), LONG, 1));
    }
}

fn forbid_on_even_ranks(rank: usize) {
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
    let calls = [
        libc::SYS_membarrier,
        libc::SYS_process_vm_readv,
        libc::SYS_process_vm_writev,
        libc::SYS_pidfd_open,
    ];
    let (rules, refuse) =
        (calls.map(|call| (call, vec![])).into(), SeccompAction::Errno(libc::EPERM as u32));
    let filter = SeccompFilter::new(
        rules,
        SeccompAction::Allow,
        refuse,
        std::env::consts::ARCH.try_into().unwrap(),
    );
    if rank.is_multiple_of(2) {
        seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
        assert!(
            rustix::thread::membarrier(rustix::thread::MembarrierCommand::GlobalExpedited).is_err()
        );
    }
}

fn forbidden_system_calls_are_done_without(mut r: Rank) {
    // The others are asleep by the time that each rank in turn joins the barrier.
    for turn in 0..30 {
        if turn % 3 == r.rank {
            r.stage.pause();
        }
        r.barrier();
    }
    random_traffic(r);
}

fn crowd(_: usize) {
    let allowed = sched_getaffinity(rustix::process::getppid()).unwrap();
    let mut one = CpuSet::new();
    one.set((0..CpuSet::MAX_CPU).find(|&core| allowed.is_set(core)).unwrap());
    sched_setaffinity(None, &one).unwrap();
}

/// A rank that held the core for its time slice would be preempted in most barriers, for a slice's
/// worth of processor time each.
fn eight_ranks_on_one_core_pass_barriers(mut r: Rank) {
    const BARRIERS: u64 = 2000;
    (0..BARRIERS).for_each(|_| r.barrier());
    let stat = Process::myself().unwrap().stat().unwrap();
    let milliseconds = (stat.utime + stat.stime) * 1000 / procfs::ticks_per_second();
    assert!(milliseconds < BARRIERS / 2, "{milliseconds} ms of processor time");
}

fn swap_pids(r: &mut Rank) -> i32 {
    let mut pid = [0];
    r.ep.send_recv(Op::send(r.other, 0, &[std::process::id()]), Op::recv(r.from(0), &mut pid))
        .unwrap();
    pid[0]
}

fn a_blocked_rank_sleeps_until_it_is_sent_something(mut r: Rank) {
    let other = Process::new(swap_pids(&mut r)).unwrap();
    if r.rank == 1 {
        r.stage.raise("blocking");
        r.expect(r.from(1), 8, 1);
        return;
    }
    r.stage.await_flag("blocking");
    let threads = || -> Vec<_> {
        let statuses = other.tasks().unwrap().map(|task| task.unwrap().status().unwrap());
        statuses.map(|status| (status.state, status.voluntary_ctxt_switches)).collect()
    };
    // No thread of it runs, or wakes, for as long as it is watched.
    eventually(|| {
        let before = threads();
        std::thread::sleep(Duration::from_millis(300));
        (before.iter().all(|thread| thread.0.starts_with('S')) && threads() == before).then_some(())
    });
    r.ep.send(r.other, 1, &pattern(8, 1)).unwrap();
}

fn die_of_membarrier() {
    use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
    let rules = [(libc::SYS_membarrier, vec![])].into();
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter =
        SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::KillProcess, architecture);
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
}

fn many_ranks_on_a_machine_sleep_without_interrupting_each_other(mut r: Rank) {
    for _ in 0..3 {
        r.barrier();
        assert_eq!(
            kind_of(r.ep.probe_timeout(Match::tag(1), Duration::from_millis(20))),
            ErrorKind::TimedOut
        );
    }
    r.barrier();
}

fn a_rank_without_membarrier_sleeps_too(r: Rank) {
    a_blocked_rank_sleeps_until_it_is_sent_something(r);
}

fn many_idle_lanes_are_parked_and_heard_again(mut r: Rank) {
    r.barrier();
    for turn in 1..8 {
        if r.rank == 0 {
            (0..20_000).for_each(|_| _ = r.ep.progress());
            r.stage.raise(&format!("turn-{turn}"));
            // It never sleeps, so only the doorbell can tell it.
            eventually(|| r.ep.try_probe(Match::tag(turn)).unwrap());
        } else if r.rank == turn as usize {
            r.stage.await_flag(&format!("turn-{turn}"));
            r.ep.send(r.world.peer(0), turn, &NOTHING).unwrap();
        }
    }
    r.barrier();
}

fn stalled_peers_do_not_hold_up_the_staging_memory(mut r: Rank) {
    const COUNT: u64 = 40;
    r.barrier();
    if r.rank != 0 {
        r.stage.raise(&format!("computing-{}", r.rank));
        r.stage.await_flag(if r.rank == 6 { "flooded" } else { "finished" });
        (0..COUNT).for_each(|tag| _ = r.expect(Match::tag(tag), 16384, tag));
        return r.stage.raise("finished");
    }
    for rank in 1..7 {
        r.stage.await_flag(&format!("computing-{rank}"));
        (0..COUNT).for_each(|tag| {
            _ = r.ep.post(Op::send(r.world.peer(rank), tag, pattern(16384, tag))).unwrap()
        });
    }
    r.stage.raise("flooded");
    (0..6 * COUNT).for_each(|_| _ = r.ep.wait_next().unwrap().result().unwrap());
}

fn a_forked_child_neither_speaks_for_its_parent_nor_hides_its_death(mut r: Rank) {
    let source = r.registered(&pattern(LONG, 1));
    r.barrier();
    if r.rank == 0 {
        r.expect(r.from(1), LONG, 1);
        r.barrier();
        let error = r.ep.recv(r.from(2), &mut [0u8]).unwrap_err();
        return assert!(error.to_string().contains("its process ended"), "{error}");
    }
    assert!(std::process::Command::new("true").status().unwrap().success());
    // SAFETY: the control thread is asleep, and each child only frees memory or waits.
    unsafe {
        match libc::fork() {
            0 => {
                drop((source, r));
                libc::_exit(0)
            }
            child => assert_eq!(libc::waitpid(child, std::ptr::null_mut(), 0), child),
        }
        if libc::fork() == 0 {
            // It keeps every descriptor, until the launcher ends it.
            libc::sleep(2 * PATIENCE.as_secs() as u32);
            libc::_exit(0);
        }
    }
    r.ep.send(r.other, 1, &source).unwrap();
    r.barrier();
    r.stage.die();
}

fn a_stopped_peer_is_not_dead(mut r: Rank) {
    let other = swap_pids(&mut r);
    if r.rank == 1 {
        kill_process(rustix::process::getpid(), Signal::STOP).unwrap();
        r.expect(r.from(1), LONG, 1);
        return;
    }
    eventually(|| (Process::new(other).unwrap().stat().unwrap().state == 'T').then_some(()));
    let id = r.ep.post(Op::send(r.other, 1, pattern(LONG, 1))).unwrap();
    assert_eq!(kind_of(r.ep.wait_timeout(id, Duration::from_millis(100))), ErrorKind::TimedOut);
    kill_process(Pid::from_raw(other).unwrap(), Signal::CONT).unwrap();
    r.ep.wait(id).unwrap().result().unwrap();
}

/// The limit on descriptors in flight does not apply to a privileged process.
fn drop_privileges(_: usize) {
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
        .unwrap();
}

fn greetings_wait_while_too_many_descriptors_are_in_flight(mut r: Rank) {
    let open = || matchwire::Builder::new().secret("s").open().unwrap();
    let other = swap_pids(&mut r);
    if r.rank == 1 {
        let mut servers: Vec<_> = (0..40).map(|_| open()).collect();
        servers
            .iter()
            .for_each(|server| r.ep.send(r.other, 1, server.address().to_bytes()).unwrap());
        kill_process(rustix::process::getpid(), Signal::STOP).unwrap();
        return servers
            .iter_mut()
            .for_each(|server| _ = server.recv(Match::any(), &mut [0u8]).unwrap());
    }
    let addresses = [(); 40]
        .map(|()| matchwire::Address::from_bytes(&r.ep.recv_vec(r.from(1)).unwrap().0).unwrap());
    eventually(|| (Process::new(other).unwrap().stat().unwrap().state == 'T').then_some(()));
    let mut client = open();
    // Packets that nobody reads keep more descriptors in flight than the limit below allows.
    let (hoard, unread) = std::os::unix::net::UnixDatagram::pair().unwrap();
    let files = [std::os::fd::AsFd::as_fd(&hoard); 250];
    let mut space = [std::mem::MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(250))];
    let mut control = rustix::net::SendAncillaryBuffer::new(&mut space);
    control.push(rustix::net::SendAncillaryMessage::ScmRights(&files));
    rustix::net::sendmsg(&hoard, &[], &mut control, rustix::net::SendFlags::empty()).unwrap();
    limit_descriptors(240);
    for address in &addresses {
        let peer = client.connect(address);
        client.post(Op::send(peer, 1, vec![1u8])).unwrap();
    }
    assert_eq!(kind_of(client.wait_next_timeout(Duration::from_millis(100))), ErrorKind::TimedOut);
    drop(unread);
    kill_process(Pid::from_raw(other).unwrap(), Signal::CONT).unwrap();
    (0..40).for_each(|_| _ = client.wait_next().unwrap().result().unwrap());
}
