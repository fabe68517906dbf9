//! Frames from a provider: a real peer's, which may be damaged, dropped or repeated, and forged ones.

#![no_main]

use arbitrary::Arbitrary;
use matchwire_fuzz::{Act, Job, Network, Options, ROGUE, VICTIM};

#[derive(Arbitrary, Debug)]
enum Word {
    Small(u8),
    Medium(u16),
    Huge(u8),
    Any(u64),
    /// From a frame that was really sent, since ids and keys' names cannot be guessed.
    Heard {
        back: u8,
        at: u8,
    },
}

#[derive(Arbitrary, Debug)]
enum Step {
    Act(bool, Act),
    /// Lets this many of the rogue's frames through.
    Pass(u8),
    /// These three change the rogue's next frame.
    Replace(u8, Word),
    Flip(u8, u8),
    Resize(u16),
    Drop,
    /// Gives the victim an earlier frame of either side.
    Repeat(u8),
    Forge {
        kind: u8,
        flags: u8,
        channel: u32,
        words: Vec<Word>,
        padding: u8,
    },
    Raw(Vec<u8>),
    Block(bool),
}

fn heard(network: &Network, back: u8) -> &[u8] {
    network.heard.iter().rev().nth(back.into()).map_or(&[], |frame| frame)
}

impl Word {
    fn bytes(&self, network: &Network) -> [u8; 8] {
        u64::to_ne_bytes(match *self {
            Self::Small(n) => n.into(),
            Self::Medium(n) => n.into(),
            Self::Huge(n) => (u64::MAX >> (n & 1)) - u64::from(n >> 1),
            Self::Any(n) => n,
            Self::Heard { back, at } => {
                let words = heard(network, back).as_chunks().0;
                return words.get(usize::from(at % 8)).copied().unwrap_or_default();
            }
        })
    }
}

fn tamper(network: &mut Network, step: &Step) -> Option<()> {
    match *step {
        Step::Act(..) => {}
        Step::Pass(count) => {
            for _ in 0..count {
                let frame = network.held.pop_front()?;
                network.deliver(frame);
            }
        }
        Step::Replace(at, ref word) => {
            let bytes = word.bytes(network);
            *network.held.front_mut()?.as_chunks_mut().0.get_mut(usize::from(at % 16))? = bytes;
        }
        Step::Flip(at, bits) => *network.held.front_mut()?.get_mut(usize::from(at))? ^= bits,
        Step::Resize(len) => network.held.front_mut()?.resize(len.into(), 1),
        Step::Drop => drop(network.held.pop_front()),
        Step::Repeat(back) => network.deliver(heard(network, back).to_vec()),
        Step::Forge { kind, flags, channel, ref words, padding } => {
            let first = u64::from(channel) << 32 | u64::from(flags) << 24 | u64::from(kind) << 16;
            let mut frame = first.to_ne_bytes().to_vec();
            frame.extend(words.iter().flat_map(|word| word.bytes(network)));
            frame.resize(frame.len().max(24) + usize::from(padding), 0);
            network.deliver(frame);
        }
        Step::Raw(ref frame) => network.deliver(frame.clone()),
        Step::Block(is_blocked) => network.is_blocked = is_blocked,
    }
    Some(())
}

libfuzzer_sys::fuzz_target!(|input: (Options, bool, Vec<Step>)| {
    let (options, is_lost, steps) = input;
    let mut job = Job::new(options, false);
    for step in steps.iter().take(100) {
        tamper(&mut job.network(), step);
        match *step {
            Step::Act(is_rogue, act) => job.act(is_rogue, act),
            Step::Pass(_) => [VICTIM, ROGUE].into_iter().for_each(|rank| job.progress(rank)),
            _ => {}
        }
    }
    job.finish(is_lost);
});
