//! Discards the messages that nothing can receive any more, because their group is dropped or revoked.
//!
//! A receive, probe or claim that was waiting when its group was dropped goes on waiting, and still matches.

use hashbrown::HashSet;

use super::{
    execution::number_in,
    group::Usage,
    standing::{CollectiveName, Standings},
};
use crate::{
    Envelope, Match,
    context::Context,
    tag::{Refusal, TagLayer},
};

/// Refuses a message that has just joined the unexpected queue, unless its group may yet receive it.
pub(super) fn review(
    standings: Standings<'_>,
    tag: &mut TagLayer,
    cx: &mut Context,
    envelope: &Envelope,
) {
    let group = Usage::of(envelope.channel).and_then(|(_, name)| standings.groups.named(name));
    if group.is_some_and(|group| !group.is_dropped() && !group.is_revoked()) {
        return tag.receiver.set_wanted_channel(Some(envelope.channel));
    }
    let is_wanted = |(usage, name)| match (standings.groups.named(name), usage) {
        (None, Usage::Messages | Usage::Collectives) => standings.groups.is_being_made(name),
        (Some(group), Usage::Messages) => !group.is_dropped() && group.message_error().is_none(),
        (Some(group), Usage::Collectives) => number_in(envelope.tag) < group.revoked_from(),
    };
    if !Usage::of(envelope.channel).is_some_and(is_wanted) {
        let selector = Match::tag(envelope.tag).from(envelope.peer).channel(envelope.channel);
        explain_refusal(standings, tag, cx, envelope);
        tag.receiver.refuse_oldest(cx, &selector, Refusal::GroupDropped);
    }
}

/// Frees the messages that have arrived on one of a group's channels.
pub(super) fn discard(
    standings: Standings<'_>,
    tag: &mut TagLayer,
    cx: &mut Context,
    usage: Usage,
    name: u32,
) {
    let all = Match::any().channel(usage.channel(name));
    let mut told = HashSet::new();
    while let Some(message) = tag.receiver.peek(&all) {
        // A sender's later collectives fail with its oldest.
        if message.sender_waits && told.insert(message.envelope.peer) {
            explain_refusal(standings, tag, cx, &message.envelope);
        }
        tag.receiver.refuse_oldest(cx, &all, Refusal::GroupDropped);
    }
}

/// Frees the messages that the job's ranks have sent on the default channel, once the world has been revoked.
pub(super) fn discard_of_world(tag: &mut TagLayer, cx: &mut Context) {
    let senders: HashSet<_> =
        tag.receiver.unexpected().map(|message| message.envelope.peer).collect();
    let mut ranks =
        Vec::from_iter(senders.into_iter().filter(|&peer| !cx.conn.peers().is_external(peer)));
    ranks.sort_unstable();
    for selector in ranks.into_iter().map(|peer| Match::any().from(peer)) {
        while tag.receiver.peek(&selector).is_some() {
            tag.receiver.refuse_oldest(cx, &selector, Refusal::GroupDropped);
        }
    }
}

/// Tells the sender of a collective's message, ahead of the refusal, what became of that collective here.
#[cold]
fn explain_refusal(
    standings: Standings<'_>,
    tag: &TagLayer,
    cx: &mut Context,
    envelope: &Envelope,
) {
    if let Some((Usage::Collectives, group)) = Usage::of(envelope.channel) {
        let name = CollectiveName { group, number: number_in(envelope.tag) };
        standings.answer(tag, cx, envelope.peer, name);
    }
}
