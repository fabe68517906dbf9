//! What a test's body is given, with the steps that many tests share.

use std::time::Duration;

use matchwire::{
    Builder, Channel, Endpoint, Envelope, Group, Key, Match, Op, Peer, Remote, Rights, Segment,
    Sharing,
};

use super::{Backstage, NOTHING, PATIENCE, pattern};

pub struct Rank {
    pub ep: Endpoint,
    pub world: Group,
    pub rank: usize,
    /// The next rank, round the ring.
    pub other: Peer,
    /// With the job's settings.
    pub builder: Builder,
    pub stage: Box<dyn Backstage>,
    /// The run's seed, which is the same on every rank.
    pub seed: u64,
}

impl Rank {
    pub(super) fn new(
        (ep, world): (Endpoint, Group),
        builder: Builder,
        stage: Box<dyn Backstage>,
        seed: u64,
    ) -> Self {
        let (rank, other) = (world.rank(), world.peer((world.rank() + 1) % world.size()));
        Self { ep, world, rank, other, builder, stage, seed }
    }

    /// Another endpoint with the job's settings, which is no part of the job. Two of these cannot
    /// meet over libfabric's `shm`, so they get its `tcp`.
    pub fn open(&self, secret: &str) -> Endpoint {
        self.outsider(secret).open().unwrap()
    }

    pub fn outsider(&self, secret: &str) -> Builder {
        let tcp = (super::devices::fabric() == "fabric:shm").then_some("fabric:tcp");
        let builder =
            tcp.into_iter().fold(self.builder.clone(), |builder, tcp| builder.set("provider", tcp));
        builder.secret(secret)
    }

    /// When it returns, every message posted before it has arrived.
    pub fn barrier(&mut self) {
        let (channel, world) = (Channel::new(u16::MAX), &self.world);
        let peers = (0..world.size()).map(|rank| world.peer(rank));
        self.ep
            .scope(|scope| {
                for peer in peers {
                    scope.post(Op::recv(
                        Match::tag(0).from(peer).channel(channel),
                        Vec::<u8>::new(),
                    ))?;
                    scope.post(Op::send(peer, 0, &NOTHING).channel(channel))?;
                }
                Ok(())
            })
            .unwrap();
    }

    /// Makes progress, and receives nothing, until a flag is raised.
    pub fn progress_until(&mut self, flag: &str) {
        for _ in 0..PATIENCE.as_millis() {
            if self.stage.is_raised(flag) {
                return;
            }
            self.nap();
        }
        panic!("{flag} was never raised");
    }

    /// Whether it is on shared memory, and not a simulated or perhaps emulated network.
    pub fn is_fast(&mut self) -> bool {
        self.barrier();
        let provider = self.ep.provider(self.other);
        self.barrier();
        provider == Some("shm")
    }

    /// Makes progress for a millisecond.
    pub fn nap(&mut self) {
        let nothing = Match::any().from(self.ep.me()).channel(Channel::new(9999));
        self.ep.probe_timeout(nothing, Duration::from_millis(1)).unwrap_err();
    }

    pub fn attach_from(&mut self, owner: Peer) -> Remote {
        let bytes = self.ep.recv_vec::<u8>(Match::tag(1).from(owner)).unwrap().0;
        self.ep.attach(&Key::from_bytes(&bytes).unwrap()).unwrap()
    }

    /// Gives a key to the rank before, and attaches that of the next.
    pub fn swap_keys(&mut self, key: &Key) -> Remote {
        let before = self.world.peer((self.rank + self.world.size() - 1) % self.world.size());
        self.ep.send(before, 1, key.to_bytes()).unwrap();
        let remote = self.attach_from(self.other);
        self.barrier();
        remote
    }

    /// This rank's new segment, and all of the next rank's.
    pub fn neighbours(&mut self, len: usize, sharing: Sharing) -> (Segment, Remote) {
        let segment = self.ep.alloc_segment(len, sharing).unwrap();
        let key = self.ep.grant(&segment, .., Rights::ALL).unwrap();
        (segment, self.swap_keys(&key))
    }

    /// A new segment on rank 0, which every rank attaches.
    pub fn first_ranks_segment(
        &mut self,
        len: usize,
        sharing: Sharing,
    ) -> (Option<Segment>, Remote) {
        let segment = (self.rank == 0).then(|| self.ep.alloc_segment(len, sharing).unwrap());
        if let Some(segment) = &segment {
            let key = self.ep.grant(segment, .., Rights::ALL).unwrap().to_bytes();
            (0..self.world.size())
                .for_each(|rank| self.ep.send(self.world.peer(rank), 1, &key).unwrap());
        }
        let remote = self.attach_from(self.world.peer(0));
        self.barrier();
        (segment, remote)
    }

    /// Selects `tag` from the next rank.
    pub fn from(&self, tag: u64) -> Match {
        Match::tag(tag).from(self.other)
    }

    /// Receives `pattern(len, mark)`, whatever its length.
    pub fn expect(&mut self, selector: Match, len: usize, mark: u64) -> Envelope {
        let (bytes, envelope) = self.ep.recv_vec::<u8>(selector).unwrap();
        assert!(bytes == pattern(len, mark), "{envelope:?} is not {len} bytes marked {mark}");
        envelope
    }

    pub fn registered(&mut self, bytes: &[u8]) -> matchwire::Buf {
        let mut buf = self.ep.alloc(bytes.len()).unwrap();
        buf.copy_from_slice(bytes);
        buf
    }
}
