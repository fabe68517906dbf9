//! A task farm that takes work back from a slow worker, and survives a dead one.
//!
//! `matchwire run -n 4 --keep-going target/release/examples/farm [TASKS [crash]]`
//!
//! Rank 0 hands out lists of numbers, and the other ranks pick out the primes. Rank 2 is slow. With
//! `crash` the last worker aborts in the middle of a task, so the launcher's status is that worker's
//! although the farm finishes. If no worker is left, rank 0 does the rest itself.

#![forbid(unsafe_code)]

use std::{collections::VecDeque, error::Error, time::Duration};

use matchwire::{Endpoint, ErrorKind, Fresh, Group, Level, Match, Op, OpId, Peer};

// The tags. A task and its answer carry the task's number as their header data.
const TASK: u64 = 0;
const ANSWER: u64 = 1;
const STOP: u64 = 2;

/// A worker has one task to work on, and one waiting so that it never idles.
const DEPTH: usize = 2;

/// Some of these are longer than the eager limit, and some shorter.
fn numbers(task: usize) -> Vec<u64> {
    (task as u64..).take(1 + task * 997 % 3000).collect()
}

fn primes(numbers: &[u64]) -> Vec<u64> {
    let is_prime = |&n: &u64| n > 1 && (2..=n.isqrt()).all(|d| !n.is_multiple_of(d));
    numbers.iter().copied().filter(is_prime).collect()
}

fn work(ep: &mut Endpoint, farmer: Peer, is_slow: bool, crashes: bool) -> matchwire::Result<()> {
    let mut numbers = Vec::new();
    loop {
        // A claim tells the length before there is a buffer. Unlike a probe it reserves the message,
        // so the farmer cannot take it back between here and the receive.
        let claim = ep.claim(Match::any().from(farmer))?;
        let envelope = claim.envelope();
        numbers.resize(envelope.count::<u64>(), 0u64);
        ep.run(Op::recv_claimed(claim, &mut numbers)).0?;
        if envelope.tag().bits() == STOP {
            return Ok(());
        }
        if crashes {
            std::process::abort();
        }
        for _ in 0..if is_slow { 100 } else { 0 } {
            std::thread::sleep(Duration::from_millis(10));
            // The receiver decides whether a send is cancelled, so a long task must let it.
            ep.progress();
        }
        ep.run(Op::send(farmer, ANSWER, &primes(&numbers)).data(envelope.data())).0?;
    }
}

/// What the farmer knows of a worker.
struct Worker {
    rank: usize,
    peer: Peer,
    /// The receive of its next answer.
    answer: OpId,
    /// Its unanswered tasks, oldest first, each with the send that carries it.
    tasks: Vec<(usize, OpId)>,
}

/// A receive that names a worker fails if that is lost, which is how the farmer finds out.
fn expect_answer(ep: &mut Endpoint, peer: Peer, rank: usize) -> matchwire::Result<OpId> {
    let op = Op::recv(Match::tag(ANSWER).from(peer), Fresh::<u64>::new());
    Ok(ep.post(op.token(rank as u64))?)
}

/// Returns the answer to each task.
fn farm(ep: &mut Endpoint, world: &Group, tasks: usize) -> matchwire::Result<Vec<Vec<u64>>> {
    let (mut todo, mut answers) = (VecDeque::from_iter(0..tasks), vec![Vec::new(); tasks]);
    let (mut workers, mut taken_back) = (Vec::new(), 0);
    for rank in 1..world.size() {
        let peer = world.peer(rank);
        workers.push(Worker { rank, peer, answer: expect_answer(ep, peer, rank)?, tasks: vec![] });
    }
    loop {
        while let Some(worker) = workers.iter_mut().min_by_key(|worker| worker.tasks.len())
            && worker.tasks.len() < DEPTH
            && let Some(task) = todo.pop_front()
        {
            // Only an open send can be cancelled. At this level it is open until it is received.
            let op = Op::send(worker.peer, TASK, numbers(task)).until(Level::Matched);
            worker.tasks.push((task, ep.post(op.data(task as u64).token(worker.rank as u64))?));
        }
        if workers.iter().all(|worker| worker.tasks.is_empty()) {
            break;
        }
        // One worker has run dry, so ask for the tasks that wait behind the others' current ones.
        if workers.iter().any(|worker| worker.tasks.is_empty()) {
            let waiting = workers.iter().flat_map(|worker| worker.tasks.iter().skip(1));
            waiting.for_each(|&(_, send)| ep.cancel(send));
        }

        let mut done = ep.wait_next()?;
        let Some(place) = workers.iter().position(|w| w.rank as u64 == done.token()) else {
            continue; // Another operation has already told of this worker's loss.
        };
        let worker = &mut workers[place];
        match done.result() {
            Ok(envelope) if done.id() == worker.answer => {
                let task = envelope.data() as usize;
                answers[task] = done.take_vec().expect("the receive was into a `Fresh<u64>`");
                worker.tasks.retain(|held| held.0 != task);
                worker.answer = expect_answer(ep, worker.peer, worker.rank)?;
            }
            Ok(_) => {} // The worker has started a task.
            // The worker will never see this task, so giving it to another repeats no work.
            Err(error) if error.kind() == ErrorKind::Cancelled => {
                let cancelled = worker.tasks.extract_if(.., |held| held.1 == done.id());
                todo.extend(cancelled.map(|held| held.0));
                taken_back += 1;
            }
            Err(error) if error.kind() == ErrorKind::PeerLost => {
                println!("giving up on worker {}: {error}", worker.rank);
                todo.extend(workers.remove(place).tasks.iter().map(|held| held.0));
            }
            Err(error) => return Err(error),
        }
    }
    for task in todo {
        answers[task] = primes(&numbers(task));
    }
    for worker in &workers {
        match ep.send(worker.peer, STOP, &[0u64; 0]) {
            Err(error) if error.kind() != ErrorKind::PeerLost => return Err(error),
            _ => {}
        }
    }
    println!("workers lost: {}, tasks taken back: {taken_back}", world.size() - 1 - workers.len());
    Ok(answers)
}

fn main() -> Result<(), Box<dyn Error>> {
    let tasks: usize = std::env::args().nth(1).map_or(Ok(40), |text| text.parse())?;
    let crash = std::env::args().nth(2).is_some_and(|word| word == "crash");
    let (mut ep, world) = matchwire::init()?;
    let rank = world.rank();
    if rank > 0 {
        return Ok(work(&mut ep, world.peer(0), rank == 2, crash && rank == world.size() - 1)?);
    }
    let answers = farm(&mut ep, &world, tasks)?;
    if let Some(task) = (0..tasks).find(|&task| answers[task] != primes(&numbers(task))) {
        return Err(format!("the answer to task {task} is wrong").into());
    }
    println!("all {tasks} answers are right");
    Ok(())
}
