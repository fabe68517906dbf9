//! Jobs under the real torchrun, which `SUITE_TORCHRUN` names. Each has namespaces of its own, since
//! PyTorch's store listens on every address.

use super::hosts::makes_jobs;

/// With `--standalone`, `MASTER_ADDR` is the machine's name.
const ALONE: &str = r#"unset MATCHWIRE_SECRET MATCHWIRE_PROVIDER
    echo "127.0.0.1 localhost $(hostname)" >/run/hosts0
    alone() { on 0 "$SUITE_TORCHRUN" --no-python --standalone --nproc-per-node 3 "$@"; }
"#;

#[test]
#[ignore = "ci/test-long runs it"]
fn one_machine_needs_no_secret_and_a_restarted_job_joins_again() {
    let script = r#"alone --max-restarts 1 sh -c '"$@" && [ $TORCHELASTIC_RESTART_COUNT$RANK != 00 ]' rank "${bench[@]}""#;
    makes_jobs(2, &[ALONE, script].concat());
}

#[test]
#[ignore = "ci/test-long runs it"]
fn three_hosts_join_beside_pytorchs_store() {
    let script = r#"job() {
            on $1 "$SUITE_TORCHRUN" --no-python --nnodes 3 --node-rank $1 --master-addr first "${bench[@]}"
        }
        on_each job; wait"#;
    makes_jobs(1, script);
}
