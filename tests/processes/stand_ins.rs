//! What the providers ask of real drivers, and do about their refusals, as their stand-ins see it.

use serde_json::Value;

use crate::harness::{
    devices::{StandIn, can_run, has_fabric, is_guest},
    processes::*,
    *,
};

/// A job that has ended, and the lines of its stand-ins' log.
#[derive(Debug)]
struct Run {
    ended: Ended,
    log: Vec<String>,
}

impl Run {
    /// Runs `matchwire bench` on two ranks, each after a shell command, with variables such as `A=b C=d`.
    fn new(stand_in: StandIn, prelude: &str, variables: &str, arguments: &str) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        let script =
            format!(r#"{prelude}; exec "$0" bench {arguments} --verify --duration 5ms --json"#);
        let mut command = matchwire();
        command.args(["run", "-n", "2", "sh", "-ec", &script, env!("CARGO_BIN_EXE_matchwire")]);
        command.env("LD_LIBRARY_PATH", stand_in.directory()).env("STAND_IN_LOG", log.path());
        command.envs(variables.split(' ').map(|pair| pair.split_once('=').unwrap()));
        let ended = Running::start(&mut command).finish();
        Self {
            ended,
            log: std::fs::read_to_string(log).unwrap().lines().map(str::to_owned).collect(),
        }
    }

    fn on_fabric(profile: &str, arguments: &str) -> Self {
        let variables = format!(
            "STAND_IN={profile} MATCHWIRE_PROVIDER=fabric:{profile} MATCHWIRE_INTERFACE=lo"
        );
        Self::new(StandIn::Fabric, ":", &variables, arguments).passed()
    }

    /// The two ranks play two nodes, each with one of the guest's devices and the default providers.
    fn between_nodes(variables: &str, arguments: &str) -> Self {
        let prelude =
            "export MATCHWIRE_NODE=n$PMI_RANK MATCHWIRE_DEVICE=rxe$PMI_RANK FI_PROVIDER=shm";
        Self::new(StandIn::Verbs, prelude, variables, arguments).passed()
    }

    fn passed(self) -> Self {
        assert!(self.ended.status.success(), "{self:?}");
        self
    }

    fn first(&self, field: &str) -> Value {
        serde_json::from_str::<Value>(self.ended.stdout.lines().next().unwrap()).unwrap()[field]
            .clone()
    }

    /// The rest of each line that starts so. There is at least one.
    #[track_caller]
    fn logged(&self, start: &str) -> Vec<&str> {
        let mut lines = Vec::from_iter(self.log.iter().filter_map(|line| line.strip_prefix(start)));
        assert!(!lines.is_empty(), "no {start:?} in {self:?}");
        lines.sort_unstable();
        lines
    }
}

#[test]
fn omni_path_has_atomics_and_keeps_the_lists_that_it_is_given() {
    if has_fabric("omni_path_has_atomics_and_keeps_the_lists_that_it_is_given") {
        assert_eq!(Run::on_fabric("opx", "fetch-add,put,get 8").first("protocol"), "device");
    }
}

#[test]
fn slingshot_ranks_take_their_own_nics_with_long_queues() {
    if has_fabric("slingshot_ranks_take_their_own_nics_with_long_queues") {
        let run = Run::on_fabric("cxi", "latency 8");
        assert_eq!(run.logged("domain "), ["cxi0", "cxi1"]);
        assert_eq!((run.logged("cq "), run.logged("receives ")), (vec!["0"; 2], vec!["255"; 2]));
    }
}

#[test]
fn efas_frames_are_longer_than_what_it_injects() {
    if has_fabric("efas_frames_are_longer_than_what_it_injects") {
        let run = Run::on_fabric("efa", "latency 12k");
        assert!(
            run.logged("longest-message ").iter().all(|len| len.parse::<u32>().unwrap() > 12 << 10)
        );
    }
}

#[test]
fn psm_is_passed_over_unless_it_is_named_and_then_is_not_slept_on() {
    if !has_fabric("psm_is_passed_over_unless_it_is_named_and_then_is_not_slept_on") {
        return;
    }
    for psm in ["psm2", "psm3"] {
        let variables = format!("STAND_IN={psm} MATCHWIRE_PROVIDER=fabric MATCHWIRE_INTERFACE=lo");
        let run = Run::new(StandIn::Fabric, ":", &variables, "latency 8").passed();
        assert!(!run.first("provider").as_str().unwrap().contains("psm"), "{run:?}");
        let mut info = matchwire();
        info.args(["info", "--json"]).env("LD_LIBRARY_PATH", StandIn::Fabric.directory());
        info.env("STAND_IN", psm)
            .env("MATCHWIRE_PROVIDER", format!("fabric:{psm}"))
            .env("MATCHWIRE_INTERFACE", "lo");
        let info: Value = serde_json::from_str(&Running::start(&mut info).finish().stdout).unwrap();
        assert_eq!(info["providers"][2]["properties"]["can sleep"], "false", "{info}");
    }
}

/// The guest then finds it built.
#[test]
fn the_stand_in_for_rdma_drivers_builds() {
    assert!(StandIn::Verbs.directory().join("libibverbs.so.1").exists());
}

fn has_guest(name: &str) -> bool {
    can_run(name, is_guest(), "the soft-RoCE guest")
}

#[test]
fn a_driver_without_rc_qps_is_passed_over_with_its_reason_and_a_cure_by_verbs() {
    if !has_guest("a_driver_without_rc_qps_is_passed_over_with_its_reason_and_a_cure_by_verbs") {
        return;
    }
    for (driver, reason) in [("irdma-iwarp", "is iWARP"), ("efa", "neither InfiniBand nor RoCE")] {
        let run = Run::between_nodes(&format!("STAND_IN={driver}"), "latency 8");
        let says = |words| run.ended.stderr.matches(words).count() == 2;
        assert!(
            run.first("provider") == "tcp" && says(reason) && says("matchwire info --check"),
            "{run:?}"
        );
    }
}

#[test]
fn passing_refusals_and_small_limits_leave_a_job_on_verbs() {
    if !has_guest("passing_refusals_and_small_limits_leave_a_job_on_verbs") {
        return;
    }
    for variables in [
        "STAND_IN=mlx5-roce STAND_IN_FAULTS=rtr-timeout=2,create-srq=1,create-qp=1",
        "STAND_IN=bnxt_re STAND_IN_LIMITS=max_srq_wr=256,max_cqe=100",
    ] {
        assert_eq!(
            Run::between_nodes(variables, "latency 8").first("provider"),
            "verbs",
            "{variables}"
        );
    }
}

#[test]
fn a_device_with_no_qp_left_is_named_as_the_cause_of_tcp_in_place_of_verbs() {
    if has_guest("a_device_with_no_qp_left_is_named_as_the_cause_of_tcp_in_place_of_verbs") {
        let run = Run::between_nodes("STAND_IN_LIMITS=free_qps=0", "latency 8");
        assert!(
            run.first("provider") == "tcp" && run.ended.stderr.contains("none to spare"),
            "{run:?}"
        );
    }
}

#[test]
fn an_operators_settings_reach_the_driver_of_verbs() {
    if !has_guest("an_operators_settings_reach_the_driver_of_verbs") {
        return;
    }
    let has_all =
        |run: &Run, start, words| run.logged(start).iter().all(|line| line.contains(words));
    let settings = "STAND_IN=mlx5-ib MATCHWIRE_SERVICE_LEVEL=3 MATCHWIRE_PARTITION_KEY=0x8001";
    let run = Run::between_nodes(settings, "fetch-add 8");
    assert!(has_all(&run, "rtr ", "sl=3 pkey_index=1 "), "{run:?}");
    assert!(
        run.logged("rts ").contains(&"timeout=18 retry=7")
            && run.logged("qp ").contains(&"send_wr=64 inline=256")
    );
    let accesses = |run: &Run| {
        Vec::from_iter(
            run.logged("mr access=0x").iter().map(|flags| u32::from_str_radix(flags, 16).unwrap()),
        )
    };
    let [atomic, relaxed] = [8, 1 << 20];
    assert!(accesses(&run).iter().any(|flags| flags & relaxed != 0));
    assert!(accesses(&run).iter().any(|flags| flags & (atomic | relaxed) == atomic));
    let run = Run::between_nodes(
        "STAND_IN=mlx5-roce MATCHWIRE_GID_INDEX=1 MATCHWIRE_RELAXED_ORDERING=no",
        "latency 8",
    );
    assert!(
        has_all(&run, "rtr ", "sgid_index=1 ")
            && accesses(&run).iter().all(|flags| flags & relaxed == 0)
    );
}

#[test]
fn nics_of_which_one_has_atomics_work_together_over_verbs() {
    if has_guest("nics_of_which_one_has_atomics_work_together_over_verbs") {
        for rank in 0..2 {
            let prelude = format!(
                "export MATCHWIRE_DEVICE=rxe$PMI_RANK; [ $PMI_RANK = {rank} ] || export STAND_IN=irdma-roce"
            );
            let run = Run::new(StandIn::Verbs, &prelude, "MATCHWIRE_PROVIDER=verbs", "fetch-add 8")
                .passed();
            assert_eq!(run.first("protocol"), "emulated");
        }
    }
}

on! { [verbs]
    ranks_spread_over_infiniband_ports_that_reach_each_other_by_verbs:
        Job::of(2).set("provider", "verbs").behind(StandIn::Verbs, "mlx5-ib").set("device", "auto"),
}

fn ranks_spread_over_infiniband_ports_that_reach_each_other_by_verbs(mut r: Rank) {
    assert_eq!(r.ep.providers()[0].device(), format!("rxe{}:1", r.rank));
    r.barrier();
}
