//! Runs the tests between two endpoints on several pairs and threads at once, and pools their results.

use std::sync::{Barrier, Mutex, PoisonError};

use anyhow::Result;
use matchwire::{Endpoint, Group, Op, Peer};

use super::{Case, Options, outcome::Outcome, pair::Pair, report::Report};

/// An endpoint's part in a pair.
pub(super) struct Seat {
    pub(super) other: Peer,
    pub(super) leads: bool,
    /// The leaders and then the followers, if there are several pairs.
    pub(super) pairs: Option<Group>,
}

pub(super) struct Crew<'a> {
    options: &'a Options,
    cases: &'a [Case],
    barrier: Barrier,
    figures: Mutex<Vec<[f64; 6]>>,
}

/// The other threads may be waiting for one that fails, so that ends the process.
fn or_exit<T>(outcome: Result<T>) -> T {
    outcome.unwrap_or_else(|error| {
        crate::complain(format_args!("{error:#}"));
        std::process::exit(1)
    })
}

impl<'a> Crew<'a> {
    /// `open` gives the endpoint of each thread but the first.
    pub(super) fn run(
        options: &'a Options,
        cases: &'a [Case],
        (ep, seat): (&mut Endpoint, Option<Seat>),
        open: impl FnMut(u32) -> Result<(Endpoint, Option<Seat>)>,
        report: Option<&mut Report<'_>>,
    ) -> Result<()> {
        let crew = &Self {
            options,
            cases,
            barrier: Barrier::new(options.threads as usize),
            figures: Mutex::default(),
        };
        let others = (1..options.threads).map(open).collect::<Result<Vec<_>>>()?;
        std::thread::scope(|threads| {
            for (mut ep, seat) in others {
                threads.spawn(move || or_exit(crew.work(&mut ep, seat, None)));
            }
            let outcome = crew.work(ep, seat, report);
            outcome
                .or_else(|error| if options.threads > 1 { or_exit(Err(error)) } else { Err(error) })
        })
    }

    fn work(
        &self,
        ep: &mut Endpoint,
        seat: Option<Seat>,
        mut report: Option<&mut Report<'_>>,
    ) -> Result<()> {
        let Some(Seat { other, leads, pairs }) = seat else { return Ok(()) };
        let mut pair = Pair::new(ep, other, leads, self.options);
        for &case in self.cases {
            self.barrier.wait();
            pairs.iter().try_for_each(|pairs| pair.ep.barrier(pairs))?;
            let mut outcome: Outcome = pair.measure(case)?;
            let mut all = vec![outcome.figures(); 2 * self.options.pairs as usize];
            if let Some(pairs) = &pairs {
                pair.ep.run(Op::allgather(pairs, &mut all)).0?;
            }
            let figures = || self.figures.lock().unwrap_or_else(PoisonError::into_inner);
            figures().extend(&all[..all.len() / 2]);
            self.barrier.wait();
            if let Some(report) = &mut report {
                outcome.pool(&std::mem::take(&mut *figures()));
                report.add(outcome)?;
            }
        }
        Ok(())
    }
}
