//! Active messages: a message's tag picks the handler that runs where it arrives.
//!
//! `matchwire run -n 4 target/release/examples/active_messages [QUEENS]`
//!
//! One persistent receive takes every message. The handlers count the ways to place queens on a
//! board, by sending each partial placement to some rank. No rank knows how many messages it will get.

#![forbid(unsafe_code)]

use std::error::Error;

use matchwire::{Match, Op, Reduce};

/// The longest payload, which has a byte for each queen.
const LONGEST: usize = 10;
/// Small, so that even a short run fills it. A real program would take a megabyte.
const INBOX: usize = 256;

const EXTEND: u64 = 0;
const SOLVED: u64 = 1;
const HANDLERS: [fn(&mut State, &[u8]); 2] = [extend, solved];

struct State {
    queens: usize,
    ranks: usize,
    solutions: usize,
    /// Ranks, handlers and payloads. A handler cannot send, since its payload borrows the endpoint.
    outbox: Vec<(usize, u64, Vec<u8>)>,
}

/// Passes on each way to add a queen.
fn extend(state: &mut State, placed: &[u8]) {
    for next in extensions(placed, state.queens) {
        let hash = next.iter().fold(0, |hash, &column| 11 * hash + usize::from(column));
        let is_whole = next.len() == state.queens;
        let (rank, handler) = if is_whole { (0, SOLVED) } else { (hash % state.ranks, EXTEND) };
        state.outbox.push((rank, handler, next));
    }
}

fn solved(state: &mut State, _placed: &[u8]) {
    state.solutions += 1;
}

/// The placements with one more queen, in the next row.
fn extensions(placed: &[u8], queens: usize) -> impl Iterator<Item = Vec<u8>> {
    let is_safe = |&column: &u8| {
        placed.iter().rev().zip(1..).all(|(&c, rows)| c != column && c.abs_diff(column) != rows)
    };
    (0..queens as u8).filter(is_safe).map(move |column| [placed, &[column]].concat())
}

fn count_alone(placed: &[u8], queens: usize) -> usize {
    match placed.len() == queens {
        true => 1,
        false => extensions(placed, queens).map(|next| count_alone(&next, queens)).sum(),
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let queens: usize = std::env::args().nth(1).map_or(Ok(8), |text| text.parse())?;
    if !(1..=LONGEST).contains(&queens) {
        return Err(format!("it takes from 1 to {LONGEST} queens").into());
    }
    let (mut ep, world) = matchwire::init()?;
    let mut state = State { queens, ranks: world.size(), solutions: 0, outbox: Vec::new() };
    if world.rank() == 0 {
        state.outbox.push((0, EXTEND, Vec::new()));
    }

    // The receive ends once the longest payload might not fit, so none is ever truncated.
    let listen = |buffer: Vec<u8>| Op::recv_many(Match::any(), buffer, LONGEST);
    let (mut inbox, mut refills) = (ep.post(listen(vec![0; INBOX]))?, 0);

    // The ranks keep adding up how many messages they have sent and handled. One such census can
    // balance by chance, as they do not count at the same moment. Two alike in a row cannot.
    let (mut sent, mut handled) = (0u64, 0u64);
    let (mut census, mut previous) = (None, None);
    loop {
        for (rank, handler, payload) in state.outbox.drain(..) {
            ep.post(Op::send(world.peer(rank), handler, payload))?;
            sent += 1;
        }
        if census.is_none() {
            census = Some(ep.post(Op::allreduce(&world, vec![sent, handled], Reduce::Sum))?);
        }

        let mut event = ep.wait_next()?;
        let envelope = event.result()?;
        if !event.is_final() {
            HANDLERS[envelope.tag().bits() as usize](&mut state, ep.packed(&event)?);
            handled += 1;
        } else if event.id() == inbox {
            // It is full, and all its messages have been handled. Any that have come since are
            // waiting as unexpected ones, and the new receive takes those first.
            inbox = ep.post(listen(event.take_vec().expect("the inbox is a `Vec<u8>`")))?;
            refills += 1;
        } else if Some(event.id()) == census {
            let totals: Vec<u64> = event.take_vec().expect("the census is a `Vec<u64>`");
            if totals[0] == totals[1] && previous.as_ref() == Some(&totals) {
                break;
            }
            (census, previous) = (None, Some(totals));
        }
    }
    ep.cancel(inbox);

    if world.rank() == 0 {
        let (found, expected) = (state.solutions, count_alone(&[], queens));
        if found != expected {
            return Err(format!("found {found} solutions instead of {expected}").into());
        }
        println!("{found} solutions; rank 0 handled {handled} messages, with {refills} refills");
    }
    Ok(())
}
