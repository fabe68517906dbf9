//! Opens an endpoint: its settings, its providers and its job.

use std::{
    fmt,
    io::Write,
    net::SocketAddr,
    sync::{
        Arc, Once,
        atomic::{AtomicBool, Ordering},
    },
};

use matchwire_core::setup::{Config, Setup};
use matchwire_transport::{
    Access, Budget, EndpointId, Identity, LocalRanks, MAX_CREDENTIAL, random,
    wireup::{Admission, Secret, node_id},
};

use crate::{
    Endpoint, Error, ErrorKind, Group, Result,
    dialer::{self, LookUp},
    exchange::{Book, Exchange},
    host::{System, observing::TraceFile},
    launcher::{Placement, Seed, Session, failure, hold, spare_store},
    providers,
    settings::{self, Choice, Values},
    wire_up::{self, Locality, Reach},
};

static HAS_TRACED: AtomicBool = AtomicBool::new(false);

/// An endpoint's place in its job.
struct Membership {
    seed: Seed,
    rank: u32,
    size: u32,
    /// Absent without a launcher.
    placement: Option<Placement>,
    local: LocalRanks,
    reach: Reach,
}

/// Opens an endpoint with settings that override those of the environment. `matchwire info --settings`
/// lists them.
///
/// ```
/// let (ep, world) = matchwire::Builder::new().set("eager_limit", "64 KiB").init()?;
/// # Ok::<(), matchwire::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    settings: Vec<(String, String)>,
    /// Empty text gives no secret.
    secret: Option<Option<Secret>>,
    place: Option<String>,
    index: u32,
    access: Access,
}

// Its policy of admission is never called through it.
impl std::panic::UnwindSafe for Builder {}
impl std::panic::RefUnwindSafe for Builder {}

impl Builder {
    /// A builder with nothing set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives a setting a value. A bad name or value is reported when the endpoint is opened.
    pub fn set(mut self, name: &str, value: impl fmt::Display) -> Self {
        if settings::is_secret(name) {
            return self.secret(value.to_string().trim());
        }
        self.settings.push((name.to_owned(), value.to_string()));
        self
    }

    /// What another endpoint must know in order to connect. By default it is random, and known only
    /// to the ranks of the job, as it is if this is empty.
    pub fn secret(self, secret: impl AsRef<[u8]>) -> Self {
        let secret = Some(secret.as_ref()).filter(|secret| !secret.is_empty());
        Self { secret: Some(secret.map(Secret::new)), ..self }
    }

    /// Lets endpoints that have the [`secret`](Self::secret) [`dial`](Endpoint::dial) this one at `place`,
    /// which is `host:port`. With port 0, [`Endpoint::listening`] tells which it got.
    ///
    /// On a loopback address it takes only callers from this machine. No other port need be open.
    ///
    /// ```
    /// let builder = matchwire::Builder::new().secret("long and random");
    /// let server = builder.clone().listen("127.0.0.1:0").open()?;
    /// let mut client = builder.open()?;
    /// let peer = client.dial(server.listening().unwrap())?;
    /// assert_eq!(client.provider(peer), Some("shm"));
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    pub fn listen(self, place: impl fmt::Display) -> Self {
        Self { place: Some(place.to_string()), ..self }
    }

    /// What it presents to each endpoint that it calls, such as a name or a token: up to 4 KiB. That travels unencrypted.
    pub fn credential(mut self, credential: impl Into<Vec<u8>>) -> Self {
        self.access.credential = credential.into();
        self
    }

    /// Has `policy` decide on each caller that knows the [`secret`](Self::secret), before that can send anything. A
    /// caller that it refuses is told the reason, with [`Rejected`](ErrorKind::Rejected) if it has dialled.
    ///
    /// It runs on the endpoint's control thread, so it must not block, and may be asked more than once for one caller. The
    /// ranks of the endpoint's own job are not put to it.
    ///
    /// ```
    /// # use matchwire::*;
    /// let builder = Builder::new().secret("long and random");
    /// let policy = |caller: &Identity| match caller.credential() {
    ///     b"ada" => Ok(()),
    ///     _ => Err("this is Ada's".to_owned()),
    /// };
    /// let mut server = builder.clone().listen("127.0.0.1:0").admit(policy).open()?;
    /// let place = server.listening().unwrap();
    /// assert_eq!(builder.clone().open()?.dial(place).unwrap_err().kind(), ErrorKind::Rejected);
    ///
    /// let mut client = builder.credential("ada").open()?;
    /// let peer = client.dial(place)?;
    /// client.send(peer, 1, b"hello")?;
    /// let caller = server.probe(Match::any())?.peer();
    /// assert_eq!(server.identity(caller).unwrap().credential(), b"ada");
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    pub fn admit(
        mut self,
        policy: impl Fn(&Identity) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        self.access.policy = Some(Arc::new(policy));
        self
    }

    /// Which of its rank's endpoints [`init`](Self::init) opens; by default, 0. The endpoints with
    /// the same index, one on each rank, form a world of their own.
    ///
    /// Threads can open different indexes at the same time. Every rank must open the same ones, and
    /// those that one rank opens in a fixed order must be opened in that order by all.
    ///
    /// ```
    /// std::thread::scope(|threads| {
    ///     for index in 0..4 {
    ///         threads.spawn(move || {
    ///             let (mut ep, world) = matchwire::Builder::new().index(index).init().unwrap();
    ///             ep.send(world.peer(0), 7, &[index]).unwrap();
    ///         });
    ///     }
    /// });
    /// ```
    pub fn index(self, index: u32) -> Self {
        Self { index, ..self }
    }

    /// Opens an endpoint in the job that a launcher started this process in, or else in a job of one
    /// rank. It returns once every rank has called it.
    ///
    /// Once that endpoint is closed, the ranks can all call it again, and get a new world. For
    /// several endpoints at once, see [`index`](Self::index).
    pub fn init(self) -> Result<(Endpoint, Group)> {
        // Joining comes first, so that a rank which exits over a bad setting ends its job.
        let values = self.values();
        let session = Session::join(&values)?;
        let values = values?;
        let rank = session.map_or(0, |session| session.rank);
        hold_if_asked(&values, rank);
        let Some(session) = session else { return self.alone(values) };
        let placement = match session.placement.clone() {
            Err(_) if values.node.is_some() => Placement::Unknown,
            placement => placement?,
        };
        let mut place = session.enter(self.index, Locality::of(&values))?;
        let membership = Membership {
            seed: place.seed,
            rank,
            size: session.size,
            placement: Some(placement),
            local: placement.local_ranks(rank, session.size),
            reach: place.reach,
        };
        let setup = self.service(&values).and_then(|service| assemble(values, membership, service));
        let setup = setup.inspect_err(|error| place.decline(error))?;
        Endpoint::open(Setup { directory: Some(Box::new(place)), ..setup })
    }

    /// Opens an endpoint in a world of `size` ranks that a runtime of the program's own has started, such as
    /// MPI or PyTorch. No launcher is asked, and a process may be in any number of such worlds.
    ///
    /// Every rank calls it, and it calls `allgather` a few times on each. That is given some bytes, as many
    /// on every rank, and returns those of all the ranks, one after another from rank 0 on. If it fails or
    /// panics, so does this call, and the runtime must then end the others' `allgather`. Any other failure
    /// of one rank is an error on all.
    ///
    /// Without a [`secret`](Self::secret), a random one is among the bytes, so set one if others can read
    /// them. [`abort`](crate::abort) does not know such a world.
    ///
    /// ```
    /// use std::sync::{Barrier, Mutex};
    ///
    /// // Two threads stand in for the runtime's processes.
    /// let pieces = Mutex::new(vec![Vec::new(); 2]);
    /// let barrier = Barrier::new(2);
    /// let allgather = |rank: usize, own: &[u8]| {
    ///     pieces.lock().unwrap()[rank] = own.to_vec();
    ///     barrier.wait();
    ///     let all = pieces.lock().unwrap().concat();
    ///     barrier.wait();
    ///     std::io::Result::Ok(all)
    /// };
    /// std::thread::scope(|threads| {
    ///     for rank in 0..2 {
    ///         threads.spawn(move || {
    ///             let builder = matchwire::Builder::new();
    ///             let (mut ep, world) = builder.init_with(rank, 2, |own| allgather(rank, own)).unwrap();
    ///             ep.send(world.peer(1 - rank), 7, &[rank]).unwrap();
    ///             assert_eq!(ep.recv_vec::<usize>(matchwire::Match::tag(7)).unwrap().0, [1 - rank]);
    ///         });
    ///     }
    /// });
    /// ```
    #[doc(alias = "bootstrap", alias = "out of band", alias = "OOB")]
    pub fn init_with<E: fmt::Display>(
        self,
        rank: usize,
        size: usize,
        mut allgather: impl FnMut(&[u8]) -> Result<Vec<u8>, E>,
    ) -> Result<(Endpoint, Group)> {
        let mut allgather = |own: &[u8]| {
            allgather(own).map_err(|cause| failure(format_args!("the allgather failed: {cause}")))
        };
        self.init_through(Exchange { rank, size, allgather: &mut allgather })
    }

    fn init_through(self, mut exchange: Exchange<'_>) -> Result<(Endpoint, Group)> {
        let values = self.values();
        let (seed, reach, local) =
            exchange.survey(Locality::of(values.as_ref().unwrap_or(&Values::default())))?;
        let rank = exchange.rank as u32;
        let membership = Membership {
            seed,
            rank,
            size: exchange.size as u32,
            placement: Some(Placement::Unknown),
            local,
            reach,
        };
        let book = Book::default();
        let opened = values.and_then(|values| {
            hold_if_asked(&values, rank);
            let service = self.service(&values)?;
            let setup = assemble(values, membership, service)?;
            Endpoint::open(Setup { directory: Some(Box::new(book.clone())), ..setup })
        });
        let address = opened.as_ref().map(|(endpoint, _)| endpoint.address());
        exchange.publish(address.map_err(Error::clone), &book)?;
        opened
    }

    /// Opens an endpoint that belongs to no job. It meets others that have the same
    /// [`secret`](Self::secret) through [`Endpoint::dial`] or [`Endpoint::connect`].
    pub fn open(self) -> Result<Endpoint> {
        let values = self.values()?;
        Ok(self.alone(values)?.0)
    }

    /// Reports a bad setting, here or in the environment, without opening anything.
    #[doc(hidden)]
    pub fn check(&self) -> Result<()> {
        self.values().map(drop)
    }

    /// Every setting, with the value that an endpoint would get and where that comes from.
    #[doc(hidden)]
    pub fn settings(&self) -> Result<Vec<Choice>> {
        Ok(self.values()?.choices)
    }

    /// The core's share of the settings.
    #[doc(hidden)]
    pub fn config(&self) -> Result<Config> {
        Ok(self.values()?.config)
    }

    pub(crate) fn values(&self) -> Result<Values> {
        static WARNED: Once = Once::new();
        let mut warnings = Vec::new();
        let values =
            Values::resolve(std::env::vars_os(), &self.settings, |text| warnings.push(text));
        WARNED.call_once(|| {
            for warning in warnings {
                let _ = std::io::stderr()
                    .write_all(format!("matchwire: warning: {warning}\n").as_bytes());
            }
        });
        let mut values = values?;
        if let Some(secret) = &self.secret {
            values.override_secret(secret.clone());
        }
        if self.access.credential.len() > MAX_CREDENTIAL {
            let len = self.access.credential.len();
            let text =
                format_args!("the credential has {len} bytes, and the limit is {MAX_CREDENTIAL}");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        values.access = self.access.clone();
        spare_store(&mut values.network.tcp_ports);
        providers::check(&values).map(|()| values)
    }

    fn alone(self, values: Values) -> Result<(Endpoint, Group)> {
        let reach = Reach::alone(&values, self.place.is_some());
        let service = self.service(&values)?;
        open_alone(values, reach, service)
    }

    /// The addresses at which the program has asked to listen.
    fn service(&self, values: &Values) -> Result<Vec<SocketAddr>> {
        if self.place.is_some() && values.secret.is_none() {
            let text = "an endpoint that listens needs a secret, which its callers must have too; set MATCHWIRE_SECRET";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        self.place.as_deref().map_or(Ok(Vec::new()), dialer::resolve)
    }
}

fn hold_if_asked(values: &Values, rank: u32) {
    if values.held_ranks.iter().any(|ranks| ranks.contains(&rank)) {
        hold(rank);
    }
}

/// Opens an endpoint in a job of one rank.
pub(crate) fn open_alone(
    values: Values,
    reach: Reach,
    service: Vec<SocketAddr>,
) -> Result<(Endpoint, Group)> {
    let membership = Membership {
        seed: random()?,
        rank: 0,
        size: 1,
        placement: None,
        local: LocalRanks::default(),
        reach,
    };
    Endpoint::open(assemble(values, membership, service)?)
}

fn assemble(mut values: Values, membership: Membership, service: Vec<SocketAddr>) -> Result<Setup> {
    let Membership { seed, rank, size, placement, local, reach } = membership;
    values.network.ranks = size;
    values.network.local_ranks = local;
    if let Some(Placement::Node(number, _)) = placement {
        values.node.get_or_insert_with(|| format!("the launcher's node {number}"));
    }
    let (job, secret) = seed.split_first_chunk().expect("the seed is longer than a job's id");
    let admission = Admission {
        id: EndpointId { job: u64::from_le_bytes(*job), rank },
        secret: values.secret.clone().unwrap_or_else(|| Secret::new(secret)),
        budget: Budget::new(values.config.unexpected_budget),
    };
    let (connector, providers) = wire_up::start(admission.clone(), values.clone(), reach, service)?;
    // No rank writes before the first has opened its endpoint.
    let afresh = placement.is_some() && rank == 0 && !HAS_TRACED.swap(true, Ordering::Relaxed);
    let trace = values.trace.as_deref().map(|path| TraceFile::open(path, afresh));
    let host =
        Box::new(System::new(&values, LookUp(connector.control().clone()), trace.transpose()?)?);
    let config = Config {
        node: node_id(values.node.as_deref().unwrap_or_default()),
        header_limit: matchwire_core::setup::HEADER_LIMIT,
        ..values.config
    };
    Ok(Setup {
        config,
        admission,
        size,
        directory: None,
        providers,
        connector: Box::new(connector),
        host,
    })
}
