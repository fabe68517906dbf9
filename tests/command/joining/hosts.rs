//! Jobs between three hosts that are network namespaces of the test's own.

use super::*;
use crate::harness::devices::can_run;

/// Host N is 10.9.0.(N + 1) and fd00::(N + 1), and `on N` runs a command there. The name `first` is host 0,
/// but 127.0.1.1 on that host itself, as Debian has it.
const HOSTS: &str = r#"
mount -t tmpfs none /run && mkdir /run/netns && ip link add switch type bridge && ip link set switch up
for n in 0 1 2; do
    ip netns add n$n && ip link add port$n type veth peer name eth0 netns n$n
    ip link set port$n master switch up && ip -n n$n link set lo up && ip -n n$n link set eth0 up
    ip -n n$n addr add 10.9.0.$((n + 1))/24 dev eth0 && ip -n n$n addr add fd00::$((n + 1))/64 dev eth0 nodad
    echo "10.9.0.1 first" >/run/hosts$n
done
echo "127.0.1.1 first" >/run/hosts0
on() { ip netns exec "n$1" sh -c 'mount --bind "/run/hosts$0" /etc/hosts && exec "$@"' "$@"; }
node() { on "$1" "$MW" run --no-bind -n 1 --nodes 3 --node-rank "$1" --rendezvous "${@:2}"; }
await() { for _ in {1..6000}; do "$@" && return; sleep 0.01; done; return 1; }
on_each() { for n in 2 1 0; do { "$@" $n || echo "host $n: status $?"; } & done; }
bench=("$MW" bench allreduce 4096 --verify --json --duration 1ms)
"#;

/// Returns nothing if namespaces cannot be made.
fn between_hosts(script: &str) -> Option<Ended> {
    let command = |script: &str| {
        let mut command = Command::new("unshare");
        command.args([
            "--map-root-user",
            "--net",
            "--mount",
            "--pid",
            "--mount-proc",
            "--kill-child",
        ]);
        command.args(["bash", "-ec", &[HOSTS, script].concat()]).stdin(Stdio::null());
        command.env("MW", env!("CARGO_BIN_EXE_matchwire")).env("MATCHWIRE_SECRET", "shared");
        command
            .env_remove("MATCHWIRE_INTERFACE")
            .env_remove("MATCHWIRE_ADDRESS")
            .env("MATCHWIRE_PROVIDER", "tcp");
        Running::start(&mut command).finish()
    };
    let is_possible = command("on 2 ip link show eth0").status.success();
    can_run(std::thread::current().name()?, is_possible, "network namespaces")
        .then(|| command(script))
}

#[track_caller]
pub(super) fn makes_jobs(count: usize, script: &str) {
    let Some(ended) = between_hosts(script) else { return };
    let jobs = ended.stdout.matches(r#""ranks":3"#).count();
    assert!(jobs == count && !ended.stdout.contains(": status"), "{ended:?}");
}

#[test]
fn launchers_meet_by_either_family_and_by_a_name_that_is_loopback_on_its_own_host() {
    makes_jobs(
        3,
        r#"job() { node $1 "$place" "${bench[@]}"; }
        for place in 10.9.0.1:7000 '[fd00::1]:7000' first:7000; do on_each job; wait; done"#,
    );
}

#[test]
fn launchers_meet_on_one_network_while_the_settings_choose_another() {
    makes_jobs(
        1,
        r#"job() { MATCHWIRE_ADDRESS=fd00::/64 node $1 10.9.0.1:7000 "${bench[@]}"; }; on_each job; wait"#,
    );
}

#[test]
fn ranks_meet_at_a_name_that_does_not_resolve_at_first() {
    makes_jobs(
        1,
        r#"export WORLD_SIZE=3 MASTER_ADDR=first MASTER_PORT=29500
        job() { RANK=$1 on $1 "${bench[@]}"; }
        is_listening() { on 0 ss -Hltn | grep -q :22500; }
        : >/run/hosts2; on_each job; await is_listening; cat /run/hosts1 >/run/hosts2; wait"#,
    );
}

#[test]
fn every_listener_is_among_the_ports_allowed_and_none_has_that_of_pytorchs_store() {
    let script = r#"export MATCHWIRE_TCP_PORTS=7000-7004 WORLD_SIZE=3 MASTER_ADDR=first MASTER_PORT=7001
        job() { RANK=$1 on $(($1 / 2)) "${bench[@]}" --duration 500ms; }
        launched() { node $1 first:7000 "${bench[@]}" --duration 500ms; }
        bench=("${bench[@]:0:6}")
        for kind in job launched; do
            on_each $kind
            while [[ $(jobs -r) ]]; do for n in 0 1 2; do on $n ss -Hltn; done; sleep 0.1; done
        done | awk '/^LISTEN/ { if ($4 !~ /:700[0234]$/) print "a listener: status " $4; next } 1'"#;
    makes_jobs(2, script);
}

#[test]
fn a_second_node_0_on_another_host_is_named_on_both() {
    let script = r#"for n in 0 1; do on $n "$MW" run -n 1 --nodes 2 --node-rank 0 --rendezvous first:7000 true & done; wait"#;
    let Some(ended) = between_hosts(script) else { return };
    assert_eq!(ended.stderr.matches("node 0 is repeated").count(), 2, "{ended:?}");
}

#[test]
fn a_stopped_launcher_is_waited_for_and_a_silent_host_is_named() {
    let script = r#"export MATCHWIRE_KEEPALIVE=2s
        job() { node $1 first:7000 sh -c 'echo $PPID >/run/up$PMI_RANK; exec sleep 600' 2>/run/said$1; }
        on_each job; await test -s /run/up0 -a -s /run/up1 -a -s /run/up2
        kill -STOP "$(</run/up1)"; sleep 4; kill -CONT "$(</run/up1)"; cat /run/said?
        echo cut; ip link set port0 down; wait; cat /run/said[12] >&2"#;
    let Some(ended) = between_hosts(script) else { return };
    assert!(
        ended.stdout.starts_with("cut") && ended.stdout.matches("status 1").count() == 3,
        "{ended:?}"
    );
    assert_eq!(ended.stderr.matches("matchwire: node 0 ").count(), 2, "{ended:?}");
}
