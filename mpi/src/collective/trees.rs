//! Algorithms among the ranks of one side, for the reductions that the endpoint has no kernel for. All combine in the
//! order of the ranks, so an operator need not commute.

use std::mem::swap;

use super::{
    Root,
    reductions::{Recipients, Reduction},
    team::{Team, Whom::Local},
};
use crate::{error::Result, memory::Memory, operator::Combiner};

/// What one rank has combined so far, and room for what another sends.
pub struct Partial<'a> {
    team: &'a Team,
    combiner: Combiner,
    pub value: Memory,
    spare: Memory,
}

impl<'a> Partial<'a> {
    pub fn new(team: &'a Team, reduction: &Reduction) -> Result<Self> {
        let operand = reduction.operand();
        let combiner = reduction.operator.combiner(operand.datatype())?;
        Ok(Self {
            team,
            value: combiner.copy_of(operand)?,
            spare: combiner.operand_like(operand)?,
            combiner,
        })
    }

    fn apply(&self, left: &Memory, right: &Memory) -> Result<()> {
        if self.team.has_failed() { Ok(()) } else { self.combiner.apply(left, right) }
    }

    /// Combines with what has come from another rank.
    fn absorb(&mut self, from: usize) -> Result<()> {
        if from > self.team.rank {
            swap(&mut self.value, &mut self.spare);
        }
        self.apply(&self.spare, &self.value)
    }

    /// By a binomial tree, after which rank 0 has the result.
    pub async fn reduce(&mut self) -> Result<()> {
        let Team { rank, size, .. } = *self.team;
        for distance in distances(size) {
            if rank & distance != 0 {
                self.team.send(Local(rank - distance), &self.value).await;
                break;
            }
            if rank + distance < size {
                self.team.receive(Local(rank + distance), &self.spare).await;
                self.absorb(rank + distance)?;
            }
        }
        Ok(())
    }

    /// By recursive doubling. Where the ranks are not a power of two, the first ones pair up, and one of each pair rests.
    async fn allreduce(&mut self) -> Result<()> {
        let Team { rank, size, .. } = *self.team;
        let active = 1 << size.ilog2();
        let pairs = size - active;
        let is_paired = rank < 2 * pairs;
        if is_paired && rank % 2 == 0 {
            self.team.send(Local(rank + 1), &self.value).await;
            self.team.receive(Local(rank + 1), &self.value).await;
            return Ok(());
        }
        if is_paired {
            self.team.receive(Local(rank - 1), &self.spare).await;
            self.absorb(rank - 1)?;
        }
        let place = if is_paired { rank / 2 } else { rank - pairs };
        for other in distances(active).map(|distance| place ^ distance) {
            let other = if other < pairs { 2 * other + 1 } else { other + pairs };
            self.team.swap(Local(other), &self.value, &self.spare).await;
            self.absorb(other)?;
        }
        if is_paired {
            self.team.send(Local(rank - 1), &self.value).await;
        }
        Ok(())
    }

    /// Leaves the inclusive result in `value`. Returns the exclusive one, if that is wanted and there is one.
    async fn scan(&mut self, is_exclusive: bool) -> Result<Option<Memory>> {
        let team = self.team;
        let mut before = None;
        for distance in distances(team.size) {
            let from = team.rank.checked_sub(distance);
            let to = Some(team.rank + distance).filter(|&to| to < team.size);
            let receive = from.map(|from| team.start_receive(Local(from), &self.spare));
            team.finish(
                receive.into_iter().chain(to.map(|to| team.start_send(Local(to), &self.value))),
            )
            .await;
            let Some(from) = from else { continue };
            match &before {
                Some(before) => self.apply(&self.spare, before)?,
                None if is_exclusive => before = Some(self.combiner.copy_of(&self.spare)?),
                None => {}
            }
            self.absorb(from)?;
        }
        Ok(before)
    }
}

/// The powers of two below `size`.
fn distances(size: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..size.next_power_of_two().ilog2()).map(|power| 1 << power)
}

/// From rank 0, by a binomial tree.
pub async fn broadcast(team: &Team, data: &Memory) {
    let lowest_bit = 1 << (team.rank | team.size.next_power_of_two()).trailing_zeros();
    if team.rank > 0 {
        team.receive(Local(team.rank - lowest_bit), data).await;
    }
    let children = distances(lowest_bit)
        .rev()
        .map(|distance| team.rank + distance)
        .filter(|&child| child < team.size);
    team.finish(children.map(|child| team.start_send(Local(child), data))).await;
}

/// Has rank 0 give each rank its block of `whole`, given their numbers of elements.
pub async fn scatter(team: &Team, whole: &Memory, counts: &[usize], output: &Memory) {
    let mut messages = vec![team.start_receive(Local(0), output)];
    if team.rank == 0 {
        // Packed scratch counts in bytes.
        let unit = whole.count().checked_div(counts.iter().sum()).unwrap_or(0);
        let mut first = 0;
        for (rank, count) in counts.iter().enumerate() {
            messages.push(team.start_send(Local(rank), &whole.part(first, count * unit)));
            first += count * unit;
        }
    }
    team.finish(messages).await;
}

pub async fn reduction(team: &Team, reduction: &Reduction) -> Result<()> {
    let mut partial = Partial::new(team, reduction)?;
    let output = &reduction.output;
    let result = match &reduction.recipients {
        Recipients::All => partial.allreduce().await.map(|()| Some(partial.value))?,
        Recipients::Inclusive => partial.scan(false).await.map(|_| Some(partial.value))?,
        Recipients::Exclusive => partial.scan(true).await?,
        Recipients::Root(Root::Own(0)) => partial.reduce().await.map(|()| Some(partial.value))?,
        Recipients::Root(root) => {
            partial.reduce().await?;
            if team.rank == 0 {
                team.send(Local(root.rank()), &partial.value).await;
            } else if root.is_own() {
                team.receive(Local(0), output).await;
            }
            None
        }
        Recipients::Scattered(counts) => {
            partial.reduce().await?;
            scatter(team, &partial.value, counts, output).await;
            None
        }
    };
    result.filter(|_| !team.has_failed()).map_or(Ok(()), |result| result.copy_to(output))
}
