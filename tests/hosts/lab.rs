//! Makes the hosts, and runs endpoints and jobs on them.
//!
//! A test runs again under `unshare`, so nothing that it does touches the machine's own network. Its hosts are named
//! `n0`, `n1` and so on. They start with only loopback, and their links get no link-local address unasked.

use std::{
    fs::File,
    os::fd::AsFd,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use matchwire::{Address, Builder, Endpoint, Level, Match, Op, Peer};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::harness::{
    PATIENCE,
    devices::can_run,
    processes::{Ended, Running, eventually, matchwire},
};

/// Marks the process that runs a test's body, or with `SINK` one that it has started.
const ROLE: &str = "SUITE_HOSTS";
const SINK: &str = "sink";
/// Where that process listens, on its host.
pub const SINK_PLACE: &str = "10.9.0.2:7000";
/// Far more than finding a network takes on a busy machine. `keepalive` is longer still, so a call that waits for
/// some try to time out is late.
pub const PROMPTLY: Duration = Duration::from_secs(30);

/// What the scripts can call, beside `on HOST COMMAND...`, where a host is a number.
const FUNCTIONS: &str = r#"
on() ( host=$1; shift; ip netns exec "n$host" "$@" )
# wire HOST NAME HOST NAME
wire() { ip link add "$2" netns "n$1" type veth peer name "$4" netns "n$3"; ip -n "n$1" link set "$2" up; ip -n "n$3" link set "$4" up; }
# address HOST NAME ADDRESS...
address() ( host=$1; name=$2; shift 2; for each; do echo "address add $each dev $name"; done | ip -n "n$host" -batch - )
# mute HOST NAME ADDRESS: what the host sends to that neighbour vanishes.
mute() { ip -n "n$1" neighbour replace "$3" lladdr 02:00:00:00:00:99 dev "$2"; }
# The usual network of two hosts.
lan() { wire 0 eth0 1 eth0; address 0 eth0 10.9.0.1/24; address 1 eth0 10.9.0.2/24; }
"#;

pub type Settings<'a> = &'a [(&'a str, &'a str)];

pub struct Hosts {
    count: usize,
    test: String,
}

fn this_test(launcher: &mut Command, test: &str, role: &str) -> Running {
    launcher.arg(std::env::current_exe().unwrap()).env(ROLE, role).stdin(Stdio::null());
    Running::start(launcher.args(["--exact", test, "--nocapture"]))
}

fn unshare() -> Command {
    let mut command = Command::new("unshare");
    command.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
    command.args(["--net", "--mount"]);
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("MATCHWIRE_")) {
        command.env_remove(name);
    }
    command
}

pub fn run(path: &str, count: usize, body: fn(&Hosts)) {
    let test = path.split_once("::").unwrap().1;
    match std::env::var(ROLE).as_deref() {
        Ok(SINK) => sink(),
        Ok(_) => body(&Hosts::new(count, test)),
        Err(_) => {
            let tried = unshare().args(["ip", "link", "add", "type", "veth"]).output();
            let is_possible = tried.is_ok_and(|output| output.status.success());
            if can_run(path, is_possible, "network namespaces, veth and `ip`") {
                let Ended { status, stdout, stderr } =
                    this_test(&mut unshare(), test, "body").finish();
                assert!(status.success() && stdout.contains("1 passed"), "{stdout}{stderr}");
            }
        }
    }
}

/// A service that takes messages until its first client has gone.
fn sink() {
    let builder = builder(&[("keepalive", "1s")]).listen(SINK_PLACE);
    let mut endpoint = builder.open().unwrap();
    let client = endpoint.probe_timeout(Match::any(), PATIENCE).unwrap().peer();
    while endpoint.recv_vec::<u8>(Match::any().from(client)).is_ok() {}
}

/// For endpoints that expect peers on other machines.
pub fn builder(settings: Settings<'_>) -> Builder {
    let builder = Builder::new().secret("s").set("provider", "tcp").set("keepalive", "1h");
    settings.iter().fold(builder, |builder, (name, value)| builder.set(name, value))
}

/// Sends a message, and returns the sender as the receiver knows it.
#[track_caller]
pub fn greet(sender: &mut Endpoint, peer: Peer, receiver: &mut Endpoint) -> Peer {
    sender.run_timeout(Op::send(peer, 1, "hello"), PROMPTLY).0.unwrap();
    let from = receiver.probe_timeout(Match::tag(1), PROMPTLY).unwrap().peer();
    assert_eq!(receiver.recv_vec::<u8>(Match::tag(1)).unwrap().0, b"hello");
    from
}

/// Why an endpoint cannot be reached.
#[track_caller]
pub fn failure(caller: &mut Endpoint, address: &Address) -> String {
    let peer = caller.connect(address);
    let send = Op::send(peer, 1, "hello").until(Level::Matched);
    let error = caller.run_timeout(send, PROMPTLY).0.unwrap_err();
    assert_eq!(error.kind(), matchwire::ErrorKind::PeerLost, "{error}");
    error.to_string()
}

impl Hosts {
    fn new(count: usize, test: &str) -> Self {
        let hosts = Self { count, test: test.to_owned() };
        hosts.sh(&format!(
            "mount -t tmpfs none /run
            for host in $(seq 0 {}); do
                ip netns add n$host
                ip -n n$host link set lo up
                on $host sh -ec 'cd /proc/sys/net
                    echo 0 | tee ipv4/conf/all/rp_filter ipv4/conf/default/rp_filter ipv6/conf/default/accept_dad
                    echo 1 >ipv6/conf/default/addr_gen_mode'
            done",
            count - 1
        ));
        hosts
    }

    /// Runs a script that must succeed, and returns what it has printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let output =
            Command::new("sh").arg("-ec").arg([FUNCTIONS, script].concat()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Runs a script that makes links, and waits until they carry packets.
    #[track_caller]
    pub fn build(&self, script: &str) {
        self.sh(script);
        let links = format!(
            "for host in $(seq 0 {}); do ip -n n$host -br link show type veth; done",
            self.count - 1
        );
        let is_up = |line: &str| line.split_whitespace().nth(1) == Some("UP");
        eventually(|| self.sh(&links).lines().all(is_up).then_some(()));
    }

    /// Runs a function on a host. The sockets and threads that it makes stay there.
    pub fn on<T: Send>(&self, host: usize, body: impl FnOnce() -> T + Send) -> T {
        let enter = || {
            let namespace = File::open(format!("/run/netns/n{host}")).unwrap();
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            body()
        };
        std::thread::scope(|threads| threads.spawn(enter).join().unwrap())
    }

    pub fn open(&self, host: usize, settings: Settings<'_>) -> Endpoint {
        self.on(host, || builder(settings).open()).unwrap()
    }

    /// Starts a process on `n1` that listens at `SINK_PLACE`.
    pub fn start_sink(&self) -> Running {
        this_test(Command::new("ip").args(["netns", "exec", "n1"]), &self.test, SINK)
    }

    /// Checks that one host can call another, and returns the two ends of the connection, as `ss` has them.
    #[track_caller]
    pub fn call(&self, from: usize, to: usize, settings: Settings<'_>) -> String {
        let mut caller = self.open(from, settings);
        let mut listener = self.open(to, settings);
        let peer = caller.connect(&listener.address());
        greet(&mut caller, peer, &mut listener);
        self.sh(&format!("on {from} ss -Htn state established"))
    }

    /// Runs barriers among some ranks, each of which is started by `prefix` in a shell.
    pub fn job(&self, ranks: usize, prefix: &str, settings: Settings<'_>) -> Ended {
        let script = format!("{prefix} \"$0\" bench barrier --duration 1ms");
        let mut command = matchwire();
        command.args(["run", "-n", &ranks.to_string(), "sh", "-c", &script]);
        command.arg(env!("CARGO_BIN_EXE_matchwire")).env("MATCHWIRE_KEEPALIVE", "1h");
        for (name, value) in settings {
            command.env(format!("MATCHWIRE_{}", name.to_uppercase()), value);
        }
        Running::start(command.stdin(Stdio::null())).finish()
    }

    /// Checks that a job runs with a rank on each of the first hosts.
    #[track_caller]
    pub fn assert_job_runs(&self, ranks: usize, settings: Settings<'_>) {
        let start = Instant::now();
        let ended = self.job(ranks, "exec ip netns exec n$PMI_RANK", settings);
        assert!(ended.status.success() && start.elapsed() < PROMPTLY, "{ended:?}");
    }

    /// Checks that each of the first two hosts can call the other, since in a job either call would do, and that a
    /// job runs.
    #[track_caller]
    pub fn assert_joined(&self, settings: Settings<'_>) {
        self.call(0, 1, settings);
        self.call(1, 0, settings);
        self.assert_job_runs(2, settings);
    }
}
