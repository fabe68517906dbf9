//! What only an RDMA device can show.

use std::{process::Command, time::Duration};

use matchwire::{Builder, Endpoint, ErrorKind, Match, Op, Peer, Rights, Sharing};
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{devices::can_run, processes::*, *};

mod over_verbs {
    use super::*;

    on! { [verbs]
        a_transfer_beyond_the_devices_largest_message_is_split: Job::of(2).set("provider", "verbs"),
        an_inline_limit_of_64_or_beyond_the_devices_works: Job::of(2).set("provider", "verbs").set_on(0, "verbs_inline", "64").set_on(1, "verbs_inline", "4k").set("traffic_class", "104"),
        a_stopped_holder_delays_a_revocation_until_it_is_cut_off: Job::of(2).set("provider", "verbs"),
    }
}

fn a_transfer_beyond_the_devices_largest_message_is_split(mut r: Rank) {
    // Soft-RoCE's is 8 MiB.
    const LEN: usize = (8 << 20) + 4099;
    if r.rank == 0 {
        let source = r.registered(&pattern(LEN, 1));
        return r.ep.send(r.other, 1, &source).unwrap();
    }
    let mut sink = r.ep.alloc(LEN).unwrap();
    r.ep.recv(r.from(1), &mut sink).unwrap();
    assert!(sink[..] == pattern(LEN, 1));
    // Staging it would take a thousand requests.
    let requests =
        r.ep.statistics().providers().find(|count| count.0 == "work_requests").unwrap().1;
    assert!(requests < 100, "{requests}");
}

fn an_inline_limit_of_64_or_beyond_the_devices_works(mut r: Rank) {
    for len in (0..600).step_by(8) {
        r.ep.send(r.other, 1, &pattern(len, 1)).unwrap();
        r.expect(r.from(1), len, 1);
    }
}

fn a_stopped_holder_delays_a_revocation_until_it_is_cut_off(mut r: Rank) {
    let (segment, remote) = r.first_ranks_segment(8, Sharing::new());
    let Some(segment) = segment else {
        r.ep.send(r.other, 2, &[std::process::id()]).unwrap();
        r.stage.raise("idle");
        r.stage.await_flag("cut");
        return assert_eq!(kind_of(r.ep.put(remote.at(0), &[1u64])), ErrorKind::PeerLost);
    };
    let pid = Pid::from_raw(r.ep.recv_vec::<i32>(r.from(2)).unwrap().0[0]).unwrap();
    r.stage.await_flag("idle");
    kill_process(pid, Signal::STOP).unwrap();
    // This is long enough for probes, which a stopped process's device still answers.
    let refused = r.ep.reclaim_timeout(segment, Duration::from_secs(3)).unwrap_err();
    assert_eq!((refused.error().kind(), r.ep.watch(r.other).is_ok()), (ErrorKind::TimedOut, true));
    r.ep.disconnect(r.other).unwrap();
    assert_eq!(r.ep.reclaim(refused.into_inner()).unwrap()[..], [0; 8]);
    kill_process(pid, Signal::CONT).unwrap();
    r.stage.raise("cut");
}

fn open(secret: &str) -> matchwire::Result<Endpoint> {
    Builder::new().set("provider", "verbs").secret(secret).open()
}

fn has_device(name: &str) -> bool {
    can_run(name, !devices::rdma().is_empty(), "an RDMA device")
}

#[test]
fn without_a_device_the_provider_says_why_it_is_unavailable() {
    let error =
        Builder::new().set("provider", "verbs").set("device", "absent0").open().unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unavailable
            && error.to_string().contains("verbs is unavailable: "),
        "{error}"
    );
}

#[test]
fn a_low_locked_memory_limit_is_explained_over_verbs() {
    if !has_device("a_low_locked_memory_limit_is_explained_over_verbs") {
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    let program = directory.path().join("matchwire");
    std::fs::copy(env!("CARGO_BIN_EXE_matchwire"), &program).unwrap();
    let mut command = Command::new("sh");
    command
        .args(["-c", r#"ulimit -l 64 && exec "$0" bench latency 8 --provider verbs"#])
        .arg(program);
    if rustix::process::geteuid().is_root() {
        std::fs::set_permissions(&directory, std::os::unix::fs::PermissionsExt::from_mode(0o755))
            .unwrap();
        std::os::unix::process::CommandExt::uid(&mut command, 65534);
    }
    let Ended { status, stderr, .. } = Running::start(command.current_dir("/")).finish();
    let words = ["cannot register another", "limit is 64 KiB", "ulimit -l"];
    assert!(!status.success() && words.iter().all(|words| stderr.contains(words)), "{stderr}");
}

/// Whether this is the soft-RoCE guest, whose network and mounts a test may change.
fn is_in_guest(name: &str) -> bool {
    can_run(name, rustix::system::uname().nodename() == c"rxe-vm", "the soft-RoCE guest")
}

fn output_of(program: &str, arguments: &str) -> String {
    let ended = Running::start(Command::new(program).args(arguments.split(' '))).finish();
    assert!(ended.status.success(), "{ended:?}");
    ended.stdout
}

fn ip(arguments: &str) {
    output_of("/bin/ip", arguments);
}

/// Impairs an interface of the guest until it is dropped. RDMA between the two devices crosses `eth0` and `eth1`,
/// while TCP between their addresses crosses `lo`.
struct Netem(&'static str);

impl Netem {
    fn new(interface: &'static str, impairment: &str) -> Self {
        output_of("/sbin/tc", &format!("qdisc add dev {interface} root netem {impairment}"));
        Self(interface)
    }
}

impl Drop for Netem {
    fn drop(&mut self) {
        output_of("/sbin/tc", &format!("qdisc del dev {} root", self.0));
    }
}

/// Runs a job with the default providers, each rank as a node with mounts of its own, after a shell command. Rank 0
/// is on `rxe0`, and the others are on `rxe1`.
fn job_between_nodes(ranks: usize, prelude: &str) -> Ended {
    let script = format!(
        r#"{prelude}
        export MATCHWIRE_NODE=n$PMI_RANK MATCHWIRE_INTERFACE=eth$((PMI_RANK > 0))
        exec "$0" bench barrier --duration 5ms --json"#
    );
    let mut command = matchwire();
    command.args(["run", "-n", &ranks.to_string(), "unshare", "--mount", "sh", "-ec", &script]);
    // This keeps libfabric off the devices.
    command.arg(env!("CARGO_BIN_EXE_matchwire")).env("FI_PROVIDER", "shm");
    let ended = Running::start(&mut command).finish();
    assert!(ended.status.success(), "{ended:?}");
    ended
}

const TCP_WARNING: &str = "a peer is reached by TCP";

#[test]
fn a_job_needs_no_rdma_cm_over_verbs() {
    if is_in_guest("a_job_needs_no_rdma_cm_over_verbs") {
        let ended = job_between_nodes(2, "mount --bind /dev/full /dev/infiniband/rdma_cm");
        assert!(ended.stdout.contains("verbs") && !ended.stderr.contains(TCP_WARNING), "{ended:?}");
    }
}

#[test]
fn a_node_without_a_device_uses_tcp_in_place_of_verbs() {
    if is_in_guest("a_node_without_a_device_uses_tcp_in_place_of_verbs") {
        let ended =
            job_between_nodes(2, "[ $PMI_RANK = 0 ] || mount -t tmpfs none /dev/infiniband");
        assert!(ended.stdout.contains("tcp") && ended.stderr.contains(TCP_WARNING), "{ended:?}");
    }
}

/// An endpoint on each of the guest's devices, as if on two nodes.
fn two_nodes(builder: Builder) -> [Endpoint; 2] {
    ["rxe0", "rxe1"].map(|device| {
        builder.clone().set("node", device).set("device", device).secret("s").open().unwrap()
    })
}

fn round_trip(caller: &mut Endpoint, peer: Peer, listener: &mut Endpoint) {
    caller.send(peer, 1, &pattern(100, 1)).unwrap();
    let (bytes, envelope) = listener.recv_vec::<u8>(Match::any()).unwrap();
    listener.send(envelope.peer(), 1, bytes).unwrap();
    assert!(caller.recv_vec::<u8>(Match::any()).unwrap().0 == pattern(100, 1));
}

mod impaired {
    use super::*;

    #[test]
    #[ignore = "it changes the network, so ci/test-rdma runs it alone"]
    fn each_rank_says_once_that_it_has_tcp_in_place_of_verbs() {
        if !is_in_guest("each_rank_says_once_that_it_has_tcp_in_place_of_verbs") {
            return;
        }
        let _cut = Netem::new("eth1", "loss 100%");
        // Ranks 1 and 2 still reach each other, within their device.
        let ended = job_between_nodes(3, "");
        let warnings =
            Vec::from_iter(ended.stderr.lines().filter(|line| line.contains(TCP_WARNING)));
        assert!(
            warnings.len() == 3 && warnings.iter().all(|line| line.contains("verbs: ")),
            "{ended:?}"
        );
    }

    #[test]
    #[ignore = "it changes the network, so ci/test-rdma runs it alone"]
    fn a_dead_path_falls_to_tcp_and_leaves_no_qp_of_verbs() {
        if !is_in_guest("a_dead_path_falls_to_tcp_and_leaves_no_qp_of_verbs") {
            return;
        }
        let rc_qps = || output_of("rdma", "resource show qp").matches("type RC").count();
        let connected = |provider| {
            let [mut caller, mut listener] = two_nodes(Builder::new());
            let peer = caller.connect(&listener.address());
            round_trip(&mut caller, peer, &mut listener);
            assert_eq!(caller.provider(peer), Some(provider));
            [caller, listener]
        };
        let pair = connected("verbs");
        assert_eq!(rc_qps(), 2);
        drop(pair);
        let _cut = Netem::new("eth1", "loss 100%");
        let mut pair = connected("tcp");
        eventually(|| {
            assert!(pair.iter_mut().all(|endpoint| endpoint.poll().is_none()));
            (rc_qps() == 0).then_some(())
        });
    }

    #[test]
    #[ignore = "it changes the network, so ci/test-rdma runs it alone"]
    fn frames_may_overtake_a_slow_control_connection_over_verbs() {
        if !is_in_guest("frames_may_overtake_a_slow_control_connection_over_verbs") {
            return;
        }
        let [mut caller, mut listener] = two_nodes(Builder::new().set("provider", "verbs"));
        let _delay = Netem::new("lo", "delay 200ms");
        let peer = caller.connect(&listener.address());
        for tag in 0..2 {
            caller.send(peer, tag, &pattern(100, tag)).unwrap();
        }
        for tag in 0..2 {
            let (bytes, envelope) = listener.recv_vec::<u8>(Match::any()).unwrap();
            assert!(envelope.tag() == tag.into() && bytes == pattern(100, tag));
        }
        round_trip(&mut caller, peer, &mut listener);
    }

    #[test]
    #[ignore = "it changes the network, so ci/test-rdma runs it alone"]
    fn busy_idle_and_new_links_outlive_a_flap_over_verbs() {
        if !is_in_guest("busy_idle_and_new_links_outlive_a_flap_over_verbs") {
            return;
        }
        let [mut caller, mut busy] = two_nodes(Builder::new());
        let [[_, mut idle], [_, mut new]] = [(); 2].map(|()| two_nodes(Builder::new()));
        let [to_busy, to_idle] = [&mut busy, &mut idle].map(|listener| {
            let peer = caller.connect(&listener.address());
            round_trip(&mut caller, peer, listener);
            peer
        });
        let flap = Netem::new("eth0", "loss 100%");
        caller.send(to_busy, 2, &NOTHING).unwrap();
        let to_new = caller.connect(&new.address());
        let silence = caller.probe_timeout(Match::any(), Duration::from_secs(6));
        drop(flap);
        assert_eq!(kind_of(silence), ErrorKind::TimedOut);
        busy.recv(Match::tag(2), &mut [0u8; 0]).unwrap();
        for (peer, listener) in [(to_busy, &mut busy), (to_idle, &mut idle), (to_new, &mut new)] {
            round_trip(&mut caller, peer, listener);
            assert_eq!(caller.provider(peer), Some("verbs"));
        }
    }

    #[test]
    #[ignore = "it changes the network, so ci/test-rdma runs it alone"]
    fn a_link_outlives_its_control_connection_over_verbs() {
        if !is_in_guest("a_link_outlives_its_control_connection_over_verbs") {
            return;
        }
        let established = || output_of("ss", "--no-header --tcp state established").lines().count();
        let builder = Builder::new().set("provider", "verbs").set("keepalive", "8s");
        let [mut caller, mut listener] = two_nodes(builder);
        let peer = caller.connect(&listener.address());
        round_trip(&mut caller, peer, &mut listener);
        assert!(established() >= 2);
        let cut = Netem::new("lo", "loss 100%");
        eventually(|| {
            round_trip(&mut caller, peer, &mut listener);
            (established() == 0).then_some(())
        });
        drop(cut);
        round_trip(&mut caller, peer, &mut listener);
        // Only the QP can tell of this now.
        drop(listener);
        let outcome = caller.run_timeout(Op::recv(Match::any().from(peer), &mut [0u8]), PATIENCE).0;
        assert_eq!(kind_of(outcome), ErrorKind::PeerLost);
    }
}

#[test]
#[ignore = "it changes the network, so ci/test-rdma runs it after all other tests"]
fn a_dead_port_unequal_mtus_and_a_lost_link_over_verbs() {
    if !is_in_guest("a_dead_port_unequal_mtus_and_a_lost_link_over_verbs") {
        return;
    }
    let on =
        |device| Builder::new().set("provider", "verbs").set("device", device).secret("s").open();
    for caller in 0..2 {
        ip("link set eth0 mtu 4200");
        let [mut a, mut b] = [caller, 1 - caller].map(|n| on(["rxe0", "rxe1"][n]).unwrap());
        let peer = a.connect(&b.address());
        for len in [900, 1100, 5000] {
            a.send(peer, 1, &pattern(len, 1)).unwrap();
            let (bytes, envelope) = b.recv_vec::<u8>(Match::any()).unwrap();
            b.send(envelope.peer(), 1, bytes).unwrap();
            assert!(a.recv_vec::<u8>(Match::any()).unwrap().0 == pattern(len, 1));
        }
        ip("link set eth0 mtu 1500");
    }
    let (mut a, mut b) = (on("rxe1").unwrap(), on("rxe0").unwrap());
    let peer = a.connect(&b.address());
    a.send(peer, 1, &NOTHING).unwrap();
    // The read behind an attachment is an ordered one, and some of these have to be sent again.
    let loss = Netem::new("eth1", "loss 10%");
    let segment = b.alloc_segment(8, Sharing::new()).unwrap();
    for _ in 0..40 {
        a.attach_timeout(&b.grant(&segment, .., Rights::READ).unwrap(), PATIENCE).unwrap();
        assert!(b.poll().is_none());
    }
    drop(loss);
    // Dropping every packet is a cut that no event reports.
    let cut = Netem::new("eth1", "loss 100%");
    let outcome = a.run_timeout(Op::recv(Match::any().from(peer), &mut [0u8]), PATIENCE).0;
    drop(cut);
    assert_eq!(kind_of(outcome), ErrorKind::PeerLost);
    drop((a, b));
    ip("link add dead0 type veth peer name dead1");
    ip("address add 10.78.0.1/24 dev dead0");
    output_of("rdma", "link add aaa0 type rxe netdev dead0");
    // The device stays, since the kernel would not remove it while this process has it open.
    let (mut a, mut b, dead) = (open("s").unwrap(), open("s").unwrap(), on("aaa0"));
    assert_eq!(kind_of(dead), ErrorKind::Unavailable);
    let check = || {
        let mut command = processes::matchwire();
        processes::Running::start(
            command
                .args(["info", "--check"])
                .env("MATCHWIRE_DEVICE", "aaa0")
                .env("FI_PROVIDER", "shm"),
        )
        .finish()
    };
    let ended = check();
    assert!(
        ended.status.code() == Some(1) && ended.stdout.contains("ip link set dead0 up"),
        "{ended:?}"
    );
    let peer = a.connect(&b.address());
    a.send(peer, 1, "live").unwrap();
    assert_eq!(b.recv_vec::<u8>(Match::any()).unwrap().0, b"live");
    // Duplicate address detection would make the link-local address unusable for a second.
    std::fs::write("/proc/sys/net/ipv6/conf/dead0/accept_dad", "0").unwrap();
    ["address flush dev dead0", "link set dead0 up", "link set dead1 up"].into_iter().for_each(ip);
    // A port needs no address but its link-local one.
    let [mut a, mut b] = eventually(|| Some([on("aaa0").ok()?, on("aaa0").ok()?]));
    let peer = a.connect(&b.address());
    round_trip(&mut a, peer, &mut b);
}
