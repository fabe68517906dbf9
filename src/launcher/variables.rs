//! Reads the variables by which torchrun and Kubernetes' jobs describe a job, and meets its other ranks.

use std::{env::var, str::FromStr};

use matchwire_core::setup::MAX_RANKS;
use matchwire_transport::wireup::Ports;

use super::{Placement, failure, offer::digest, peers::Peers};
use crate::{
    Result,
    bootstrap::{Meeting, Party, Place, without},
    settings::Values,
};

/// The variables that tell one job from every other that runs on a machine at the same time.
const JOB: [&str; 3] = ["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"];
/// Without `tcp_ports`, the root's port is among so many from this one on. They are below those that the
/// kernel hands out, and below PyTorch's defaults, 29400 and 29500, and their neighbours.
const FIRST_PORT: u16 = 20_000;
const PORTS: u16 = 9_000;
/// How many of `tcp_ports` the root may try, since the endpoints of other jobs take them at random.
const CANDIDATES: usize = 8;

fn text(name: &str) -> Option<String> {
    var(name).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
}

fn number<T: FromStr>(name: &str) -> Result<T> {
    let text = text(name).unwrap_or_default();
    text.parse().map_err(|_| {
        failure(format_args!("{name} is {text:?}, which is not a number in its range"))
    })
}

/// Whether the variables offer this process a rank among several.
pub(super) fn are_set() -> bool {
    let is_alone = number("WORLD_SIZE").is_ok_and(|size: u32| size == 1)
        && number("RANK").is_ok_and(|rank: u32| rank == 0);
    !is_alone
        && ["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]
            .iter()
            .all(|name| text(name).is_some())
}

pub(super) fn job_id() -> String {
    digest("", &JOB)
}

/// Keeps every listener off the port of PyTorch's store, which may open later.
pub(crate) fn spare_store(allowed: &mut Ports) {
    if let Ok(master_port) = number("MASTER_PORT") {
        *allowed = without(allowed, master_port);
    }
}

/// The ports at which the root may be. PyTorch's store has `master_port` itself.
fn ports(master_port: u16, allowed: &Ports) -> Vec<u16> {
    let mut allowed = Vec::from_iter(allowed.0.iter().cloned().flatten());
    allowed.retain(|&port| port != master_port);
    if allowed.is_empty() {
        return vec![FIRST_PORT + master_port % PORTS];
    }
    // Half a range away from the store's port, the stores of jobs with neighbouring ports are not in the way.
    let first = (usize::from(master_port.abs_diff(allowed[0])) + allowed.len() / 2) % allowed.len();
    allowed.rotate_left(first);
    allowed.truncate(CANDIDATES);
    allowed
}

/// Waits until every rank has come.
pub(super) fn join(values: Values) -> Result<Peers> {
    let rank: u32 = number("RANK")?;
    let size: u32 = number("WORLD_SIZE")?;
    if rank >= size || size > MAX_RANKS {
        return Err(failure(format_args!(
            "RANK is {rank} and WORLD_SIZE is {size}, but ranks count from 0, and a job has 1 to {MAX_RANKS}"
        )));
    }
    let master_port: u16 = number("MASTER_PORT")?;
    let ports = values
        .join_port
        .map_or_else(|| ports(master_port, &values.network.tcp_ports), |port| vec![port]);
    let host = text("MASTER_ADDR").unwrap_or_default();
    let place = Place::new(&host, ports).ok_or_else(|| {
        failure(format_args!("MASTER_ADDR is {host:?}, which is not a host's name or address"))
    })?;
    let is_local =
        place.is_loopback() || number("LOCAL_WORLD_SIZE").is_ok_and(|here: u32| here == size);
    let meeting = if is_local {
        Meeting::on_this_machine(&job_id(), rank, size, values)?
    } else {
        let secret = values.secret.clone().ok_or_else(|| {
            failure(format_args!(
                "MASTER_ADDR is {host}, and a job that reaches beyond loopback needs a secret; set \
                 MATCHWIRE_SECRET to the same long and random text for every rank"
            ))
        })?;
        let purpose = format!("the ranks of the job with MASTER_PORT {master_port}");
        Meeting::new(Party::Ranks, place, rank, size, &secret, purpose.as_bytes(), values)
    };
    let placement = if is_local { Placement::Together } else { Placement::Unknown };
    Peers::start(meeting.gather(&mut || false)?, rank, size, placement)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_roots_port_is_never_near_that_of_pytorchs_store() {
        assert_eq!(ports(29500, &Ports::default()), [22500]);
        for master_port in 0..=u16::MAX {
            assert!(ports(master_port, &Ports::default())[0].abs_diff(master_port) >= 1000);
        }
    }

    #[test]
    fn the_roots_ports_are_among_those_allowed() {
        let allowed = Ports(vec![7000..=7100]);
        for master_port in [7000, 7050, 7100, 29500] {
            let chosen = ports(master_port, &allowed);
            assert!(
                chosen
                    .iter()
                    .all(|port| (7000..=7100).contains(port) && port.abs_diff(master_port) > 30)
            );
        }
        assert_ne!(ports(29500, &allowed)[0], ports(29501, &allowed)[0]);
    }
}
