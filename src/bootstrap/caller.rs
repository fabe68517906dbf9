//! A caller's part in a meeting: it dials the root until that admits it, and waits for the start.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use super::{
    Links, MOMENT, Meeting, Mesh, Message, Party, Roster, TICK, await_readable, cancelled,
    links::Event, within,
};
use crate::{Error, ErrorKind, Peer, Result, launcher::failure};

/// The pause after each port has been tried starts at this, and doubles up to the second.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(320);

#[derive(Clone, Copy)]
enum Stage {
    /// The next call is due at this time.
    Pausing(Instant),
    Dialling,
    /// The root has yet to answer. If it goes, it was that of an earlier job.
    Asking(Peer),
    Admitted(Peer),
}

/// Why the root has not admitted this caller.
enum Obstacle {
    Unreachable(String),
    Rejected(String),
    /// Since when a job that has started has been there.
    Late(Instant),
}

struct Caller<'a> {
    meeting: &'a Meeting,
    links: Links,
    stage: Stage,
    calls: usize,
    pause: Duration,
    obstacle: Obstacle,
    /// What came from the members that the root's `Start` reached first.
    early: Vec<Event>,
}

pub(super) fn join(meeting: Meeting, is_cancelled: &mut dyn FnMut() -> bool) -> Result<Mesh> {
    let mut caller = Caller::new(&meeting)?;
    let mut has_said = false;
    let mut given_up = None;
    loop {
        if let Some((root, roster)) = caller.step()? {
            let ranks = HashMap::from([(root, 0)]);
            return Ok(Mesh::new(&meeting, caller.links, roster, ranks, caller.early));
        }
        if is_cancelled() {
            return Err(cancelled());
        }
        meeting.explain_wait(&mut has_said, || caller.awaited());
        if !meeting.is_overdue() {
            continue;
        }
        // Only the root knows who is missing.
        let Some(root) = caller.root() else {
            return Err(caller.timeout());
        };
        let since = given_up.get_or_insert_with(|| {
            caller.links.send(root, &Message::GiveUp(meeting.values.join_timeout));
            Instant::now()
        });
        if since.elapsed() >= MOMENT {
            return Err(caller.timeout());
        }
    }
}

/// For a root whose port is taken. It fails if that is by the root of the same job, which is told so too.
/// Otherwise an earlier job has had a moment in which to end.
pub(super) fn check_for_other_root(meeting: &Meeting) -> Result<()> {
    let Ok(mut caller) = Caller::new(meeting) else { return Ok(()) };
    let deadline = Instant::now() + MOMENT;
    while Instant::now() < deadline {
        match caller.step() {
            Err(error) if caller.root().is_some() => return Err(error),
            Err(_) => break,
            Ok(_) => {}
        }
    }
    Ok(())
}

impl<'a> Caller<'a> {
    fn new(meeting: &'a Meeting) -> Result<Self> {
        Ok(Self {
            meeting,
            links: meeting.open(Vec::new())?,
            stage: Stage::Pausing(Instant::now()),
            calls: 0,
            pause: FIRST_PAUSE,
            obstacle: Obstacle::Unreachable("no answer has come".to_owned()),
            early: Vec::new(),
        })
    }

    fn root(&self) -> Option<Peer> {
        match self.stage {
            Stage::Pausing(_) | Stage::Dialling => None,
            Stage::Asking(root) | Stage::Admitted(root) => Some(root),
        }
    }

    /// Handles an event, or waits a moment for one. Returns the root and its roster once the job starts.
    fn step(&mut self) -> Result<Option<(Peer, Roster)>> {
        if matches!(self.stage, Stage::Pausing(time) if time <= Instant::now()) {
            self.stage = Stage::Dialling;
            self.links.dial(self.meeting.place.target(self.calls));
            self.calls += 1;
        }
        match self.links.poll() {
            None => await_readable(&[self.links.file()], Some(TICK)),
            Some(Event::Dialled(Ok(peer))) if peer == self.links.handle().me() => self.call_again(),
            Some(Event::Message(peer, Message::Join { .. })) => {
                self.links.send(peer, &Message::NotRoot)
            }
            Some(Event::Dialled(Ok(root))) => {
                let request = self.meeting.request(&self.links);
                self.links.send(root, &request);
                self.stage = Stage::Asking(root);
                // Its loss may have been reported before the call ended.
                if self.links.handle().watch(root).is_err() {
                    self.call_again();
                }
            }
            Some(Event::Dialled(Err(error))) => self.note_failed_call(&error)?,
            Some(Event::Message(peer, message)) if Some(peer) == self.root() => {
                return Ok(self.hear(peer, message)?.map(|roster| (peer, roster)));
            }
            Some(Event::Lost(peer, _)) if Some(peer) == self.root() => {
                if let Stage::Admitted(_) = self.stage {
                    let noun = self.meeting.party.noun();
                    return Err(failure(format_args!("{noun} 0 ended before the job had started")));
                }
                self.call_again();
            }
            Some(event) => self.early.push(event),
        }
        Ok(None)
    }

    fn note_failed_call(&mut self, error: &Error) -> Result<()> {
        let why = error.to_string();
        if error.kind() == ErrorKind::Unreachable {
            if let Obstacle::Unreachable(_) = self.obstacle {
                self.obstacle = Obstacle::Unreachable(why);
            }
        } else if self.meeting.place.ports().len() > 1 {
            // Another job may have this port, and the root a later one.
            self.obstacle = Obstacle::Rejected(why);
        } else {
            return Err(failure(format_args!("cannot join {}", self.rejected(&why))));
        }
        self.call_again();
        Ok(())
    }

    fn hear(&mut self, root: Peer, message: Message) -> Result<Option<Roster>> {
        match message {
            Message::Admitted => self.stage = Stage::Admitted(root),
            Message::Start(roster) if roster.members.len() == self.meeting.size as usize => {
                return Ok(Some(roster));
            }
            Message::Failed(why) => return Err(failure(why)),
            Message::NotRoot => self.call_again(),
            Message::Late => {
                let since =
                    if let Obstacle::Late(since) = self.obstacle { since } else { Instant::now() };
                self.obstacle = Obstacle::Late(since);
                // Launchers end together, but a rank's next program may be far ahead of the root's.
                if self.meeting.party == Party::Nodes && since.elapsed() >= MOMENT / 2 {
                    return Err(failure(self.late()));
                }
                self.call_again();
            }
            Message::Start(_)
            | Message::Join { .. }
            | Message::GiveUp(_)
            | Message::Data { .. } => {
                return Err(failure("what answers at the job's port speaks out of turn"));
            }
        }
        Ok(None)
    }

    fn call_again(&mut self) {
        let mut due = Instant::now();
        if self.calls.is_multiple_of(self.meeting.place.ports().len()) {
            due += self.pause;
            self.pause = LONGEST_PAUSE.min(2 * self.pause);
        }
        self.stage = Stage::Pausing(due);
    }

    fn rejected(&self, why: &str) -> String {
        let Meeting { party, .. } = self.meeting;
        format!(
            "{} 0: {why}; MATCHWIRE_SECRET must be the same everywhere, and the port ({}) this job's alone",
            party.noun(),
            party.port_source()
        )
    }

    fn late(&self) -> String {
        let Meeting { party, place, rank, .. } = self.meeting;
        format!(
            "the job at {place} has started without this {}: {} {rank} is repeated, {} differs, or that is another job",
            party.noun(),
            party.rank_source(),
            party.size_source()
        )
    }

    fn awaited(&self) -> String {
        let noun = self.meeting.party.noun();
        match (self.stage, &self.obstacle) {
            (Stage::Admitted(_), _) => format!("other {noun}s, which {noun} 0 can name"),
            (_, Obstacle::Late(_)) => format!("{noun} 0: {}", self.late()),
            (Stage::Asking(_), _) => format!("{noun} 0, which does not answer"),
            (_, Obstacle::Rejected(why)) => self.rejected(why),
            (_, Obstacle::Unreachable(why)) => format!("{noun} 0 at {}: {why}", self.meeting.place),
        }
    }

    fn timeout(&self) -> Error {
        let time = within(self.meeting.values.join_timeout);
        let noun = self.meeting.party.noun();
        failure(if let Stage::Admitted(_) = self.stage {
            format!("the job did not start {time}, and {noun} 0 has stopped answering")
        } else {
            format!("the job did not start {time}, for want of {}", self.awaited())
        })
    }
}
