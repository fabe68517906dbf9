//! What `Group` frames say.
//!
//! A piece of news is a [`GroupUpdate`]: a subject, two arguments and any number of words. Each frame has the arguments
//! in its header, and up to five of the words. Its channel bits have the subject, and above that how many words are
//! still to come.

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::{Cause, Report};
use crate::{
    Channel, Peer,
    conn::{Connections, Control, Frame, Header, Kind, Violation},
};

const SUBJECT_BITS: u32 = 8;
/// An update may have this many words whatever it is about.
const FEW_WORDS: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub(crate) enum Subject {
    Revoked = 0,
    Question = 1,
    Answer = 2,
    Farewell = 3,
    /// These five are the messages of a consensus.
    Ask = 4,
    Contribute = 5,
    Propose = 6,
    Accept = 7,
    Left = 8,
}

pub(crate) struct GroupUpdate {
    pub(crate) subject: Subject,
    /// The name of the group, or the key of a consensus.
    pub(crate) key: u64,
    /// The number of a collective, or of an instance of a consensus.
    pub(crate) number: u64,
    pub(crate) words: SmallVec<[u64; Control::MAX_FIELDS]>,
    /// Whether its words were kept. If they were too many, it has none.
    pub(crate) is_whole: bool,
}

impl GroupUpdate {
    pub(crate) const NONSENSE: Violation = Violation("it sent news of a group that makes no sense");

    pub(crate) fn send(&self, conn: &mut Connections, peer: Peer) {
        let mut rest = &self.words[..];
        loop {
            let fields;
            (fields, rest) = rest.split_at(rest.len().min(Control::MAX_FIELDS));
            let bits = (rest.len() as u32) << SUBJECT_BITS | self.subject as u32;
            let header = Header::new(Kind::Group, [self.key, self.number]);
            let header = header.on_channel(Channel::from_bits(bits));
            conn.send_control(peer, Control::of_slice(header, fields));
            if rest.is_empty() {
                return;
            }
        }
    }
}

/// The updates whose last frames have yet to come.
#[derive(Default)]
pub(crate) struct GroupUpdates(HashMap<Peer, GroupUpdate>);

impl GroupUpdates {
    /// Returns the update that a frame completes. `most_words` tells how long one with a key can be.
    pub(crate) fn take(
        &mut self,
        mut frame: Frame<'_>,
        most_words: impl FnOnce(u64) -> usize,
    ) -> Result<Option<GroupUpdate>, Violation> {
        let bits = frame.header.channel().bits();
        let subject = Subject::from_repr(bits as u8).ok_or(GroupUpdate::NONSENSE)?;
        let [key, number] = frame.header.arguments();
        let earlier = if self.0.is_empty() { None } else { self.0.remove(&frame.peer) };
        let mut update = earlier.unwrap_or(GroupUpdate {
            subject,
            key,
            number,
            words: SmallVec::new(),
            is_whole: true,
        });
        while !frame.payload.is_empty() {
            update.words.extend(frame.fields::<1>()?);
        }
        let count = update.words.len();
        if !update.is_whole || count > FEW_WORDS && count > most_words(update.key) {
            (update.words, update.is_whole) = (SmallVec::new(), false);
        }
        if bits >> SUBJECT_BITS > 0 {
            self.0.insert(frame.peer, update);
            return Ok(None);
        }
        Ok(Some(update))
    }

    pub(crate) fn forget(&mut self, peer: Peer) {
        self.0.remove(&peer);
    }
}

/// What a member will still do in one collective with the member that asks. The numbers go in frames.
#[derive(Clone, Copy, PartialEq, Eq, strum::FromRepr)]
pub(crate) enum Standing {
    /// It may yet send and receive.
    Active = 0,
    SendsNoMore = 1,
    ReceivesNoMore = 2,
    /// It has played its whole part.
    Finished = 3,
    /// It has not started the collective, and never will.
    Absent = 4,
}

/// An update about a group's collectives.
pub(crate) enum News {
    Revoked(Report),
    /// The sender waits for the receiver in a collective, and has this history up to that one.
    Question {
        number: u64,
        history: u64,
    },
    Answer {
        number: u64,
        standing: Standing,
    },
    /// The sender is closing, having finished the collectives below this number.
    Farewell {
        finished: u64,
    },
}

impl News {
    /// Tells a peer this of the group with `name`.
    pub(crate) fn send(&self, conn: &mut Connections, peer: Peer, name: u32) {
        let mut words = SmallVec::new();
        let (subject, number) = match *self {
            Self::Revoked(Report { from, cause, culprit, ref absent }) => {
                words.extend([cause as u64, culprit as u64]);
                words.extend(absent.iter().map(|&rank| rank as u64));
                (Subject::Revoked, from)
            }
            Self::Question { number, history } => {
                words.push(history);
                (Subject::Question, number)
            }
            Self::Answer { number, standing } => {
                words.push(standing as u64);
                (Subject::Answer, number)
            }
            Self::Farewell { finished } => (Subject::Farewell, finished),
        };
        GroupUpdate { subject, key: name.into(), number, words, is_whole: true }.send(conn, peer);
    }

    /// Returns the group's name too.
    pub(crate) fn read(update: &GroupUpdate) -> Option<(u32, Self)> {
        let number = update.number;
        let news = match (update.subject, &update.words[..]) {
            (Subject::Revoked, &[cause, culprit, ref absent @ ..]) => Self::Revoked(Report {
                from: number,
                cause: Cause::from_repr(cause as usize)?,
                culprit: culprit as usize,
                absent: absent.iter().map(|&rank| rank as usize).collect(),
            }),
            (Subject::Question, &[history]) => Self::Question { number, history },
            (Subject::Answer, &[standing]) => {
                Self::Answer { number, standing: Standing::from_repr(standing as usize)? }
            }
            (Subject::Farewell, []) => Self::Farewell { finished: number },
            _ => return None,
        };
        Some((update.key.try_into().ok()?, news))
    }
}
