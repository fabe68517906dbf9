//! The orderly end of an endpoint.

use super::{cancel, connection, local, receive};
use crate::{
    Deadline, Error, ErrorKind, OpId,
    engine::{Engine, Owner, State, wait},
};

/// Stops receiving, lets open sends finish until the deadline, and ends every connection. Returns
/// an error if some of those sends did not reach their peer.
pub(crate) fn close(e: &mut Engine, deadline: Deadline) -> Option<Error> {
    cancel::adopt_orphans(e);
    e.closing = true;
    let sends = e.ops.unfinished(|slot| slot.state.is_send() && slot.owner != Owner::Abandoned);
    for id in e.ops.unfinished(|_| true) {
        let Some(index) = e.ops.find_unfinished(id) else { continue };
        match e.ops[index].state {
            State::Posted | State::Packing => cancel::request(e, index),
            State::Local => {
                let text = "the endpoint closed without receiving its own message";
                local::withdraw(e, index, Error::new(ErrorKind::Undelivered, text));
            }
            _ => {}
        }
    }
    // Two endpoints that close with sends open to each other must not wait for each other.
    for place in e.inbox.awaited() {
        let message = receive::withdraw(e, place);
        receive::refuse(e, message);
    }
    let mut open = e.ops.unfinished(|_| true);
    let mut flushed = false;
    wait::until(e, deadline, |e| {
        while open.pop_if(|id| e.ops.find_unfinished(*id).is_none()).is_some() {}
        flushed = e.net.providers.iter().all(|provider| provider.is_flushed());
        open.is_empty() && e.net.backlog.is_empty() && flushed
    });
    // The launcher must know that this rank has finished before any peer can act on its departure.
    e.directory = None;
    for peer in e.peers.linked() {
        connection::disconnect(e, peer, "this endpoint closed before the operation had ended");
    }
    report(e, &sends, flushed)
}

fn report(e: &Engine, sends: &[OpId], flushed: bool) -> Option<Error> {
    let errors = sends.iter().filter_map(|&id| e.ops[e.ops.find(id)?].error.as_ref());
    let mut errors = errors.filter(|error| error.kind() != ErrorKind::Cancelled);
    let text = match errors.next() {
        Some(first) => match errors.count() {
            0 => format!("a send was not delivered: {first}"),
            more => format!("{} sends were not delivered; the first because {first}", more + 1),
        },
        None if flushed => return None,
        None => "messages were still on their way out when the deadline passed".to_owned(),
    };
    Some(Error::new(ErrorKind::Undelivered, text))
}
