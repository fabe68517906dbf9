//! The collectives of an intercommunicator, in which each side gets the other's data. Rank 0 leads each side.

use super::{
    Root,
    movement::{Movement, Rooted},
    reductions::{Recipients, Reduction},
    team::{Team, Whom::Remote},
    trees::{self, Partial},
};
use crate::{error::Result, memory::Memory};

/// Sends to and receives from each rank of the other side, where there is memory for that.
async fn exchange(
    team: &Team,
    sent: impl Fn(usize) -> Option<Memory>,
    received: impl Fn(usize) -> Option<Memory>,
) {
    let ranks = || (0..team.remote_size).map(|step| (team.rank + step) % team.remote_size);
    let receives =
        ranks().filter_map(|rank| Some(team.start_receive(Remote(rank), &received(rank)?)));
    let sends = ranks().filter_map(|rank| Some(team.start_send(Remote(rank), &sent(rank)?)));
    team.finish(receives.chain(sends)).await;
}

pub async fn movement(team: &Team, movement: &Movement) {
    let block = |Rooted { root, own, all, .. }: &Rooted, rank| match all {
        Some(all) => Some(all.block(rank)),
        None => own.clone().filter(|_| *root == Root::Other(rank)),
    };
    match movement {
        Movement::Broadcast { root: Root::Aside, .. } => {}
        Movement::Broadcast { root: Root::Own(_), data } => team.send(Remote(0), data).await,
        Movement::Broadcast { root: Root::Other(root), data } => {
            if team.rank == 0 {
                team.receive(Remote(*root), data).await;
            }
            trees::broadcast(team, data).await;
        }
        Movement::Gather(rooted) if rooted.root.is_own() => {
            exchange(team, |_| None, |rank| block(rooted, rank)).await
        }
        Movement::Scatter(rooted) if !rooted.root.is_own() => {
            exchange(team, |_| None, |rank| block(rooted, rank)).await
        }
        Movement::Gather(rooted) | Movement::Scatter(rooted) => {
            exchange(team, |rank| block(rooted, rank), |_| None).await
        }
        Movement::Allgather { own, all, .. } => {
            exchange(team, |_| own.clone(), |rank| Some(all.block(rank))).await
        }
        Movement::Alltoall { sent, received } => {
            exchange(
                team,
                |rank| sent.as_ref().map(|sent| sent.block(rank)),
                |rank| Some(received.block(rank)),
            )
            .await;
        }
    }
}

pub async fn reduction(team: &Team, reduction: &Reduction) -> Result<()> {
    let Reduction { recipients, output, .. } = reduction;
    if let Recipients::Root(root @ (Root::Aside | Root::Own(_))) = recipients {
        if root.is_own() {
            team.receive(Remote(0), output).await;
        }
        return Ok(());
    }
    let mut partial = Partial::new(team, reduction)?;
    partial.reduce().await?;
    let is_leader = team.rank == 0;
    match recipients {
        Recipients::Root(root) if is_leader => team.send(Remote(root.rank()), &partial.value).await,
        Recipients::Root(_) => {}
        Recipients::Scattered(counts) => {
            let theirs = Memory::scratch(if is_leader { partial.value.len() } else { 0 })?;
            if is_leader {
                team.swap(Remote(0), &partial.value, &theirs).await;
            }
            trees::scatter(team, &theirs, counts, output).await;
        }
        Recipients::All => {
            if is_leader {
                team.swap(Remote(0), &partial.value, output).await;
            }
            trees::broadcast(team, output).await;
        }
        Recipients::Inclusive | Recipients::Exclusive => {
            unreachable!("an intercommunicator has no scans")
        }
    }
    Ok(())
}
