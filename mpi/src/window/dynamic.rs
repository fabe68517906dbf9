//! Dynamic windows. An origin asks its target for the key of the region that has an address, and keeps that until the
//! target's count of detached regions changes.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, HashMap, VecDeque},
    ops::Range,
    rc::Rc,
};

use matchwire::{Flush, Key, Remote, Target};

use super::{DETACHMENTS, Window, allocation::Exposed};
use crate::{
    abi::{arguments::Address, constants::*},
    comm::Comm,
    engine::{
        self,
        tasks::{self, Joined},
        transfer::Transfer,
        waiting::{self, block_on},
    },
    error::{Error, Result, ensure},
    memory::Memory,
    p2p::partner::{Partner, Purpose},
};

/// The tags of a question and of its answer, beside those of the epochs.
const QUESTION: i32 = 2;
const ANSWER: i32 = 3;
/// Room for an address and a key.
const LONGEST_ANSWER: usize = 1024;

/// This rank's, by their addresses.
type Regions = Rc<RefCell<BTreeMap<i64, Exposed>>>;

/// What this rank has attached of a target's regions.
#[derive(Default)]
struct Known {
    detachments: u64,
    remotes: BTreeMap<i64, Remote>,
}

/// The part of an access that is in one region.
pub struct Piece {
    pub target: Target,
    start: usize,
    pub len: usize,
}

impl Piece {
    /// Its share of an access's packed data.
    pub fn of(&self, bytes: &Memory) -> Memory {
        bytes.part(self.start, self.len)
    }
}

/// Cuts some blocks where they leave a segment. `locate` gives the segment that has a place, and the offset in it.
pub fn pieces(
    blocks: Vec<Range<i64>>,
    locate: impl Fn(i64) -> Result<(Remote, usize)>,
) -> Result<Vec<Piece>> {
    let mut pieces = Vec::new();
    let mut done = 0;
    for mut block in blocks {
        while !block.is_empty() {
            let (remote, offset) = locate(block.start)?;
            let len = (remote.len() - offset).min((block.end - block.start) as usize);
            pieces.push(Piece { target: remote.at(offset), start: done, len });
            block.start += len as i64;
            done += len;
        }
    }
    Ok(pieces)
}

/// Starts each piece of an access, and waits for them all.
pub fn run(pieces: &[Piece], start: impl FnMut(&Piece) -> Result<Option<Transfer>>) -> Result<()> {
    let started = Vec::from_iter(pieces.iter().map(start));
    let ended = started.into_iter().map(|transfer| transfer?.map(block_on).transpose().map(drop));
    ended.fold(Ok(()), Result::and)
}

pub struct Dynamic {
    regions: Regions,
    known: RefCell<HashMap<usize, Known>>,
    /// What has been forgotten, oldest first. It stays attached until the accesses that began before then have started.
    stale: RefCell<VecDeque<(Known, Rc<()>)>>,
    /// Each access has a clone, from before it looks for its regions until it has started. It moves to `stale` with
    /// whatever is forgotten next.
    holders: RefCell<Rc<()>>,
    /// Numbers the questions, so that each thread gets the answer to its own.
    asked: Cell<u32>,
    server: Joined<Result<()>>,
}

/// The entry whose range has an address, and where it starts.
fn containing<T>(
    map: &BTreeMap<i64, T>,
    address: i64,
    len: impl Fn(&T) -> usize,
) -> Option<(i64, &T)> {
    let (&start, entry) = map.range(..=address).next_back()?;
    (address.abs_diff(start) < len(entry) as u64).then_some((start, entry))
}

/// Answers questions until an empty one comes. An answer is empty if there is no such region.
async fn serve(comm: Rc<Comm>, regions: Regions) -> Result<()> {
    let question = Memory::scratch(size_of::<[i64; 2]>())?;
    let anyone = Partner::source(comm.clone(), ANY_SOURCE)?;
    loop {
        let envelope = anyone
            .start_receive(Purpose::Program.tag(0, QUESTION).into(), &question, false)?
            .await?;
        if envelope.is_empty() {
            return Ok(());
        }
        let [number, address]: [i64; 2] = question.read(bytemuck::pod_read_unaligned)?;
        let answer = containing(&regions.borrow(), address, |region| region.key.len())
            .map_or(Vec::new(), |(start, region)| {
                [&start.to_ne_bytes()[..], &region.key.to_bytes()].concat()
            });
        let asker = Partner::destination(comm.clone(), anyone.status(&envelope).source)?;
        drop(
            asker.send(
                Purpose::Program.tag(number as u32, ANSWER),
                &Memory::scratch_with(&answer)?,
            )?,
        );
    }
}

impl Dynamic {
    pub fn new(comm: &Rc<Comm>) -> Self {
        let regions = Regions::default();
        let server = tasks::spawn_service(serve(comm.clone(), regions.clone()));
        Self {
            regions,
            known: RefCell::default(),
            stale: RefCell::default(),
            holders: RefCell::default(),
            asked: Cell::new(0),
            server,
        }
    }

    /// Keeps the regions that an access finds attached.
    pub fn hold(&self) -> Rc<()> {
        self.holders.borrow().clone()
    }

    fn ask(&self, comm: &Rc<Comm>, rank: usize, address: i64) -> Result<(i64, Remote)> {
        let number = self.asked.replace(self.asked.get().wrapping_add(1));
        let target = Partner::destination(comm.clone(), rank as i32)?;
        let answer = Memory::scratch(LONGEST_ANSWER)?;
        let receive =
            target.start_receive(Purpose::Program.tag(number, ANSWER).into(), &answer, false)?;
        let question = Memory::scratch_with(bytemuck::bytes_of(&[number.into(), address]))?;
        drop(target.send(Purpose::Program.tag(0, QUESTION), &question)?);
        let answer = answer.part(0, block_on(receive)?.len()).read(<[u8]>::to_vec)?;
        let absent = || {
            Error::new(
                ERR_RMA_RANGE,
                format_args!("rank {rank} has attached no region that has {address:#x}"),
            )
        };
        let (start, key) = answer.split_first_chunk().ok_or_else(absent)?;
        Ok((i64::from_ne_bytes(*start), engine::endpoint()?.attach(&Key::from_bytes(key)?)?))
    }

    /// Forgets a target's regions if it has detached any since they were asked for.
    pub fn refresh(&self, window: &Window, rank: usize) -> Result<()> {
        let detachments = window.words.load(rank, DETACHMENTS)?;
        let mut known = self.known.borrow_mut();
        let kept = known.entry(rank).or_default();
        if kept.detachments < detachments {
            let fresh = Known { detachments, ..Known::default() };
            self.stale
                .borrow_mut()
                .push_back((std::mem::replace(kept, fresh), self.holders.take()));
        }
        drop(known);
        let unheld =
            || self.stale.borrow_mut().pop_front_if(|(_, holders)| Rc::strong_count(holders) == 1);
        let stale = Vec::from_iter(std::iter::from_fn(unheld).map(|(known, _)| known));
        if stale.is_empty() {
            return Ok(());
        }
        window.flush(Flush::All)?;
        stale.into_iter().try_for_each(Known::detach)
    }

    /// The region of a target that has an address, and the offset of that in it.
    pub fn locate(&self, window: &Window, rank: usize, address: i64) -> Result<(Remote, usize)> {
        let found = self.known.borrow().get(&rank).and_then(|known| {
            containing(&known.remotes, address, Remote::len).map(|(start, remote)| (start, *remote))
        });
        let (start, remote) = found.map_or_else(|| self.ask(&window.comm, rank, address), Ok)?;
        let mut known = self.known.borrow_mut();
        let kept = *known.entry(rank).or_default().remotes.entry(start).or_insert(remote);
        if kept != remote {
            // Another thread has asked at the same time.
            engine::endpoint()?.detach(remote)?;
        }
        Ok((kept, (address - start) as usize))
    }

    pub fn detach_all(&self) -> Result<()> {
        let stale = self.stale.take().into_iter().map(|(known, _)| known);
        self.known.take().into_values().chain(stale).try_for_each(Known::detach)
    }

    /// Ends the server, and gives the regions back, once no rank uses the window.
    pub fn close(&self, comm: &Rc<Comm>) -> Result<()> {
        let itself = Partner::local(comm.clone(), comm.members()?.rank)?;
        drop(itself.send(Purpose::Program.tag(0, QUESTION), &Memory::empty()?)?);
        let served = waiting::wait_for(|cx| self.server.poll(cx));
        self.regions.take().into_values().try_for_each(Exposed::withdraw).and(served)
    }
}

impl Known {
    fn detach(self) -> Result<()> {
        self.remotes.into_values().try_for_each(|remote| Ok(engine::endpoint()?.detach(remote)?))
    }
}

fn regions_of(window: &Window) -> Result<&Regions> {
    window
        .dynamic
        .as_ref()
        .map(|dynamic| &dynamic.regions)
        .ok_or_else(|| Error::new(ERR_RMA_FLAVOR, "the window is not a dynamic one"))
}

/// An empty region has nothing to reach, and is not recorded.
pub fn attach(window: Rc<Window>, base: Address, size: i64) -> Result<()> {
    let regions = regions_of(&window)?;
    if size == 0 {
        return Ok(());
    }
    let start = base.bits() as i64;
    let overlaps = regions
        .borrow()
        .range(..start.saturating_add(size))
        .next_back()
        .is_some_and(|(other, region)| other + region.key.len() as i64 > start);
    ensure!(size < 0 || !overlaps, ERR_RMA_ATTACH, "the memory overlaps a region that is attached");
    let region = Exposed::lent(base, size)?;
    regions.borrow_mut().insert(start, region);
    Ok(())
}

/// An address at which there is no region may be that of an empty one.
pub fn detach(window: Rc<Window>, base: Address) -> Result<()> {
    let Some(region) = regions_of(&window)?.borrow_mut().remove(&(base.bits() as i64)) else {
        return Ok(());
    };
    window.words.add(window.comm.members()?.rank, DETACHMENTS, 1)?;
    region.withdraw()
}
