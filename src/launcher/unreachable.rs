//! Recognises a launcher that started several ranks, and left no PMI through which to join them.
//!
//! Only variables that a launcher sets for each of its tasks count. Those that describe an
//! allocation, such as `SLURM_NTASKS`, are in a batch script too, where a program is a job of one.

use std::env::var;

use super::failure;
use crate::Error;

/// Slurm numbers the steps that `srun` did not start, such as `salloc`'s shell, from here up.
const SPECIAL_STEPS: u64 = 0xffff_fff0;
const OTHER_LAUNCHER: &str = "start it with a launcher that offers PMI-1 or PMIx: `matchwire run`, \
    `mpiexec`, `mpirun` or `srun --mpi=pmix`";

struct Launcher {
    name: &'static str,
    /// The variable that holds a task's rank.
    rank: &'static str,
    /// The variables that may hold the number of ranks. Without one, there are taken to be several ranks.
    sizes: &'static [&'static str],
    cure: &'static str,
}

/// Some set the variables of those after them as well as their own.
const LAUNCHERS: &[Launcher] = &[
    Launcher {
        name: "Flux",
        rank: "FLUX_TASK_RANK",
        sizes: &["FLUX_JOB_SIZE"],
        cure: "use `flux run -o pmi=simple`",
    },
    Launcher {
        name: "Cray PALS",
        rank: "PALS_RANKID",
        sizes: &["PMI_SIZE"],
        cure: "use `mpiexec --pmi=pmix`, or set PALS_PMI=pmix",
    },
    Launcher { name: "aprun", rank: "ALPS_APP_PE", sizes: &["PMI_SIZE"], cure: OTHER_LAUNCHER },
    Launcher {
        name: "jsrun",
        rank: "JSM_NAMESPACE_RANK",
        sizes: &["JSM_NAMESPACE_SIZE"],
        cure: "have every wrapper pass on its PMIX_* variables",
    },
    Launcher {
        name: "Open MPI",
        rank: "OMPI_COMM_WORLD_RANK",
        sizes: &["OMPI_COMM_WORLD_SIZE"],
        cure: "use Open MPI 4 or later, and have every wrapper pass on its PMIX_* variables",
    },
    Launcher {
        name: "mpirun_rsh",
        rank: "MV2_COMM_WORLD_RANK",
        sizes: &["MV2_COMM_WORLD_SIZE"],
        cure: "use MVAPICH's `mpiexec`, which offers PMI-1",
    },
    Launcher { name: "poe", rank: "MP_CHILD", sizes: &["MP_PROCS"], cure: OTHER_LAUNCHER },
    Launcher { name: "blaunch", rank: "LSF_PM_TASKID", sizes: &[], cure: OTHER_LAUNCHER },
    Launcher {
        name: "horovodrun",
        rank: "HOROVOD_RANK",
        sizes: &["HOROVOD_SIZE"],
        cure: "use `horovodrun --mpi`, whose launcher offers PMI",
    },
    Launcher {
        name: "a PMIx launcher",
        rank: "PMIX_RANK",
        sizes: &[],
        cure: "have every wrapper pass on its PMIX_* variables",
    },
    Launcher {
        name: "a launcher",
        rank: "PMI_RANK",
        sizes: &["PMI_SIZE"],
        cure: "have every wrapper pass on PMI_FD, or use a launcher that sets it, as `mpiexec` does",
    },
];

/// A sign that this process is one of several.
struct Sign {
    /// The variable without which there would be no such sign.
    variable: &'static str,
    complaint: String,
}

fn number(name: &str) -> Option<u64> {
    var(name).ok()?.trim().parse().ok()
}

fn sign(launcher: &Launcher) -> Option<Sign> {
    let Launcher { name, rank: variable, sizes, cure } = *launcher;
    let rank = number(variable)?;
    let tasks = match sizes.iter().find_map(|size| number(size)) {
        Some(size @ 2..) => format!("{size} tasks"),
        Some(_) if rank == 0 => return None,
        _ => "its tasks".to_owned(),
    };
    let complaint = format!(
        "{name} started {tasks} without PMI_FD or PMIx, so they cannot find each other; {cure}"
    );
    Some(Sign { variable, complaint })
}

fn pmi_port() -> Option<Sign> {
    let complaint =
        "the launcher set PMI_PORT, and only PMI_FD is supported; run mpiexec without -pmi-port";
    var("PMI_PORT").ok().map(|_| Sign { variable: "PMI_PORT", complaint: complaint.to_owned() })
}

fn srun() -> Option<Sign> {
    let step = number("SLURM_STEP_ID").or_else(|| number("SLURM_STEPID"));
    let task = number("SLURM_PROCID").unwrap_or(0);
    // `srun --pty` gives a terminal to the shell that is its first task. Later steps inherit the
    // variable, but have no terminal.
    let is_shell =
        task == 0 && var("SLURM_PTY_PORT").is_ok() && std::fs::File::open("/dev/tty").is_ok();
    let tasks = number("SLURM_STEP_NUM_TASKS").or_else(|| number("SLURM_NTASKS"))?;
    let is_task = step.map_or(task > 0, |step| step < SPECIAL_STEPS);
    let complaint = format!(
        "srun started {tasks} tasks without PMI, so they cannot find each other; \
         use `srun --mpi=pmix` or `srun --mpi=pmi2`"
    );
    let variable = "SLURM_*";
    (is_task && tasks > 1 && !is_shell).then_some(Sign { variable, complaint })
}

/// A job's script is PBS's task 1, and `pbsdsh` starts the others.
fn pbsdsh() -> Option<Sign> {
    let task = var("PBS_TASKNUM").ok().and_then(|task| u64::from_str_radix(task.trim(), 16).ok());
    let is_task = task > Some(1) || number("PBS_VNODENUM") > Some(0);
    let name = "pbsdsh";
    let complaint = format!("{name} offers its tasks no PMI to find each other; {OTHER_LAUNCHER}");
    is_task.then_some(Sign { variable: "PBS_*", complaint })
}

/// Other programs use the name `RANK` too, so it counts only beside `WORLD_SIZE`.
fn torchrun() -> Option<Sign> {
    number("WORLD_SIZE")?;
    let name = "torchrun, or a launcher like it,";
    let cure = "set MASTER_ADDR and MASTER_PORT too, or use a launcher that offers PMI-1 or PMIx";
    sign(&Launcher { name, rank: "RANK", sizes: &["WORLD_SIZE"], cure })
}

/// Why a process that is offered neither protocol must not take itself for a whole job.
pub(super) fn obstacle() -> Option<Error> {
    let special = [pmi_port(), torchrun(), srun()].into_iter().flatten();
    let signs: Vec<_> = special.chain(LAUNCHERS.iter().filter_map(sign)).chain(pbsdsh()).collect();
    let variables: Vec<_> = signs.iter().map(|sign| sign.variable).collect();
    Some(failure(format_args!(
        "{}. If each task is meant to be a job of one, unset {}",
        signs.first()?.complaint,
        variables.join(" and ")
    )))
}
