//! The tries of one call that have failed, as its error lists them.

use super::candidates::{Candidate, Standing};

pub(super) struct FailedTries {
    /// Why some of the peer's addresses are not tried.
    useless: Vec<String>,
    /// Each with the reason.
    failures: Vec<(Candidate, String)>,
}

impl FailedTries {
    pub(super) fn new(useless: Vec<String>) -> Self {
        Self { useless, failures: Vec::new() }
    }

    /// An address is listed once for each reason, however many sources it was called from.
    pub(super) fn add(&mut self, candidate: Candidate, why: &str) {
        let is_repeated = |(other, reason): &(Candidate, String)| {
            other.has_address_of(candidate) && reason == why
        };
        if !self.failures.iter().any(is_repeated) {
            self.failures.push((candidate, why.to_owned()));
        }
    }

    /// Addresses that share a reason are listed together, and this machine's own come last.
    pub(super) fn describe(&self) -> String {
        let mut groups: Vec<(Vec<String>, &str)> = Vec::new();
        let (own, others): (Vec<_>, Vec<_>) =
            self.failures.iter().partition(|(candidate, _)| candidate.standing() == Standing::Own);
        for (candidate, why) in others.into_iter().chain(own) {
            match groups.iter_mut().find(|(_, reason)| reason == why) {
                Some((places, _)) => places.push(candidate.to_string()),
                None => groups.push((vec![candidate.to_string()], why)),
            }
        }
        let tried =
            groups.iter().map(|(places, why)| format!("at {}, {why}", places.join(" and ")));
        Vec::from_iter(tried.chain(self.useless.iter().cloned())).join("; ")
    }
}
