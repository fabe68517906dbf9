//! The stall report: what an endpoint waits for and from whom, beside what has come instead.

use std::{
    collections::BTreeSet,
    fmt::Write as _,
    io::Write as _,
    time::{Duration, Instant},
};

use super::Worker;
use crate::{
    Channel, Envelope, Level, Peer,
    matching::Pattern,
    request::{CollectiveId, Receive, Request, Send, SendPhase, State},
};

/// The most lines in each section of a report.
const LINES: usize = 16;

/// Writes to the standard error in one piece, since ranks share that stream.
pub(crate) fn print(text: &str) {
    let _ = std::io::stderr().write_all(text.as_bytes());
}

/// When one wait is to report that it has stalled.
#[derive(Clone, Copy)]
pub(super) enum Stall {
    /// The wait has yet to pause.
    Unset,
    At(Instant),
    Reported,
}

impl Stall {
    /// Reports if it is time, and otherwise returns the time until then.
    pub(super) fn check(&mut self, worker: &Worker) -> Option<Duration> {
        let patience = worker.cx.config.stall?;
        let now = worker.now();
        let due = match *self {
            Self::Unset => now.checked_add(patience)?,
            Self::At(due) => due,
            Self::Reported => return None,
        };
        if now < due {
            *self = Self::At(due);
        } else {
            *self = Self::Reported;
            print(&worker.stall_report(Some(patience)));
        }
        due.checked_duration_since(now)
    }
}

fn describe_tag(bits: u64) -> String {
    if bits < 1 << 16 { format!("tag {bits}") } else { format!("tag {bits:#x}") }
}

/// Adds a section that has `count` lines, of which only the first few are shown.
fn add_section(text: &mut String, title: &str, count: usize, lines: impl Iterator<Item = String>) {
    let total = if count == 0 { "none".to_owned() } else { count.to_string() };
    let _ = writeln!(text, "  {title}: {total}");
    for line in lines.take(LINES) {
        let _ = writeln!(text, "    {line}");
    }
    if count > LINES {
        let _ = writeln!(text, "    and {} more", count - LINES);
    }
}

impl Worker {
    /// `waited` is how long the present wait has lasted, if that is the reason for the report.
    pub(crate) fn stall_report(&self, waited: Option<Duration>) -> String {
        let me = self.cx.conn.name(self.cx.me());
        let mut text = match waited {
            Some(time) => format!("matchwire: {me} has been in one wait for {time:?}\n"),
            None => format!("matchwire: the state of {me}\n"),
        };
        if let Some(selector) = self.probing {
            let source = selector.source.unwrap_or(Peer::NULL);
            let wanted = self.describe_pattern(selector.pattern(), source);
            let _ = writeln!(text, "  It probes for {wanted}");
        }

        let requests = &self.cx.requests;
        let open = requests.select_open(|_| true).into_iter().map(|id| &requests[id.index()]);
        let (steps, own): (Vec<_>, Vec<_>) = open.partition(|request| request.step().is_some());
        let (posted, under_way): (Vec<_>, Vec<_>) = own.into_iter().partition(|request| {
            request.state.is_unmatched() && !matches!(request.state, State::Probing(_))
        });
        let lines = under_way.iter().map(|request| self.describe_request(request, &steps));
        add_section(&mut text, "Operations under way", under_way.len(), lines);
        let lines = posted.iter().map(|request| self.describe_wanted(request));
        add_section(&mut text, "Receives that no message has matched", posted.len(), lines);

        let receiver = &self.tag.receiver;
        let lines = receiver.unexpected().map(|message| {
            let what = self.describe_message(&message.envelope);
            let source = self.describe_peer(message.envelope.peer);
            let sender = if message.sender_waits { ", whose send waits" } else { "" };
            format!("{what} from {source}{sender}")
        });
        let count = receiver.unexpected_count();
        add_section(&mut text, "Messages that no receive has matched", count, lines);
        text
    }

    /// What follows a tag to name its channel or group. It is empty for the default channel.
    pub(super) fn describe_channel(&self, channel: Channel) -> String {
        match self.coll.describe_channel(channel) {
            Some((group, _)) => format!(" in {group}"),
            None if channel == Channel::default() => String::new(),
            None => format!(" on channel {}", channel.bits()),
        }
    }

    /// A peer's name, and what is wrong with its connection.
    fn describe_peer(&self, peer: Peer) -> String {
        let conn = &self.cx.conn;
        let state = match conn.link(peer) {
            Some(link) if !link.is_connected() => " (not yet connected)",
            Some(link) if link.is_closing() => " (closing)",
            None if conn.peers().lost(peer).is_some() => " (lost)",
            Some(_) | None => "",
        };
        format!("{}{state}", conn.name(peer))
    }

    /// The messages that a pattern matches. The null peer stands for any source.
    fn describe_pattern(&self, pattern: Pattern, source: Peer) -> String {
        let (channel, bits, ignore) = pattern.parts();
        let tags = match ignore {
            0 => describe_tag(bits),
            u64::MAX => "any tag".to_owned(),
            mask => format!("{} ignoring {mask:#x}", describe_tag(bits)),
        };
        let source =
            if source == Peer::NULL { "any source".to_owned() } else { self.describe_peer(source) };
        format!("{tags}{} from {source}", self.describe_channel(Channel::from_bits(channel)))
    }

    /// The messages that an unmatched receive or a probe waits for.
    fn describe_wanted(&self, request: &Request) -> String {
        let pattern = self.tag.receiver.pattern_of(request).unwrap_or_default();
        self.describe_pattern(pattern, request.envelope.peer)
    }

    fn describe_message(&self, envelope: &Envelope) -> String {
        let Envelope { tag, channel, len, .. } = *envelope;
        if let Some((group, is_for_collectives)) = self.coll.describe_channel(channel)
            && is_for_collectives
        {
            return format!("a part of collective {} of {group}", (tag.bits() >> 16) + 1);
        }
        format!("{}{}, {len} bytes,", describe_tag(tag.bits()), self.describe_channel(channel))
    }

    /// `steps` are the open sends and receives of all the collectives.
    fn describe_request(&self, request: &Request, steps: &[&Request]) -> String {
        let what = self.describe_message(&request.envelope);
        let peer = self.describe_peer(request.envelope.peer);
        match request.state {
            State::Send(send) => format!("a send of {what} to {peer}, which {}", obstacle(send)),
            State::Matched(Receive::Rendezvous(rendezvous)) => {
                let landed = rendezvous.landed.done;
                format!("a receive of {what} from {peer}, of which {landed} bytes have come")
            }
            State::Matched(Receive::Parked { .. }) => {
                format!("a receive of {what} from {peer}, which waits for its turn")
            }
            State::MultiRecv(_) => "the last messages of a persistent receive".to_owned(),
            State::Probing(_) => format!("a probe for {}", self.describe_wanted(request)),
            State::Access(access) => self.rma.describe(access, &peer),
            State::Revoking => "a revocation, which a holder has not acknowledged".to_owned(),
            State::Collective(run) => self.describe_collective(run, steps),
            State::Agreeing(_) => self.coll.describe_agreement(&self.cx, request.id().index()),
            State::Triggered => {
                "a triggered operation, whose counter has not reached its threshold".to_owned()
            }
            State::Free | State::Starting | State::Finished | State::Posted => {
                "an operation".to_owned()
            }
        }
    }

    fn describe_collective(&self, run: CollectiveId, steps: &[&Request]) -> String {
        let is_own = |request: &Request| request.step().is_some_and(|step| step.id.run == run);
        let own_steps = steps.iter().filter(|step| is_own(step));
        let peers: BTreeSet<_> = own_steps.map(|step| step.envelope.peer).collect();
        let awaited = if peers.is_empty() {
            "an earlier collective of that group".to_owned()
        } else {
            let names = peers.into_iter().take(LINES).map(|peer| self.describe_peer(peer));
            Vec::from_iter(names).join(", ")
        };
        format!("{}, which waits for {awaited}", self.coll.describe_run(run))
    }
}

/// What keeps a send from ending.
fn obstacle(send: Send) -> &'static str {
    match send.phase {
        SendPhase::Queued => "waits for room or credit",
        SendPhase::AwaitingCts { .. } | SendPhase::Loopback => "has not received it",
        SendPhase::AwaitingFin if send.level == Level::Matched => "has not received it",
        SendPhase::Eager { .. }
        | SendPhase::Streaming { .. }
        | SendPhase::Writing(_)
        | SendPhase::AwaitingFin => "has to make progress",
    }
}
