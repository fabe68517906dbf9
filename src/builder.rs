//! Opens an endpoint: its settings, its providers and its job.

use std::{fmt, io::Write, path::PathBuf, sync::Once};

use matchwire_core::{
    provider::{Admission, Budget, EndpointId, Provider, Secret, random},
    setup::{Config, Setup, WaitMode},
};
use matchwire_fabric::Fabric;
use matchwire_shm::Shm;
use matchwire_verbs::Verbs;

use crate::{
    Endpoint, Error, ErrorKind, Group, Result,
    host::System,
    launcher::{Placement, Seed, Session, hold},
    settings::{PMIX_LIBRARY, Values},
};

struct Candidate {
    name: &'static str,
    /// Whether it listens on the network, which only a job of several nodes or the user asks for.
    is_networked: bool,
    open: fn(Admission, &Values) -> Result<Box<dyn Provider>>,
}

/// The providers, best first.
const PROVIDERS: &[Candidate] = &[
    Candidate {
        name: "shm",
        is_networked: false,
        open: |admission, values| {
            let node = values.node.as_deref().unwrap_or_default();
            Ok(Box::new(Shm::open(admission, node, values.config.wait == WaitMode::Sleep)?))
        },
    },
    Candidate {
        name: "verbs",
        is_networked: true,
        open: |admission, values| Ok(Box::new(Verbs::open(admission, values.verbs.clone())?)),
    },
    Candidate {
        name: "fabric",
        is_networked: true,
        open: |admission, values| Ok(Box::new(Fabric::open(admission, &values.fabric)?)),
    },
];

/// An endpoint's place in its job.
struct Membership {
    seed: Seed,
    rank: u32,
    size: u32,
    /// Absent without a launcher.
    placement: Option<Placement>,
}

/// Opens an endpoint with [settings](crate::SETTINGS) that override those of the environment.
///
/// ```
/// let (ep, world) = matchwire::Builder::new().set("eager_limit", "64 KiB").init()?;
/// # Ok::<(), matchwire::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    settings: Vec<(String, String)>,
    secret: Option<Secret>,
    index: u32,
}

impl Builder {
    /// A builder with nothing set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives a setting a value. A bad name or value is reported when the endpoint is opened.
    pub fn set(mut self, name: &str, value: impl fmt::Display) -> Self {
        self.settings.push((name.to_owned(), value.to_string()));
        self
    }

    /// What another endpoint must know in order to connect. By default it is random, and known only
    /// to the ranks of the job.
    pub fn secret(self, secret: impl AsRef<[u8]>) -> Self {
        Self { secret: Some(Secret::new(secret.as_ref())), ..self }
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
        let session = Session::join(&self.pmix_library())?;
        let values = self.values()?;
        let rank = session.map_or(0, |session| session.rank);
        if values.held_ranks.iter().any(|ranks| ranks.contains(&rank)) {
            hold(rank);
        }
        let Some(session) = session else { return self.alone(values) };
        let placement = match session.placement.clone() {
            Err(_) if values.node.is_some() => Placement::Unknown,
            placement => placement?,
        };
        let mut place = session.enter(self.index)?;
        let membership =
            Membership { seed: place.seed, rank, size: session.size, placement: Some(placement) };
        let setup = self.assemble(values, membership).inspect_err(|error| place.decline(error))?;
        Endpoint::open(Setup { directory: Some(Box::new(place)), ..setup })
    }

    /// Opens an endpoint that belongs to no job. It meets others that have the same
    /// [`secret`](Self::secret) through [`Endpoint::connect`].
    pub fn open(self) -> Result<Endpoint> {
        let values = self.values()?;
        Ok(self.alone(values)?.0)
    }

    /// Reports a bad setting, here or in the environment, without opening anything.
    pub fn check(&self) -> Result<()> {
        self.values().map(drop)
    }

    /// The core's share of the settings.
    #[doc(hidden)]
    pub fn config(&self) -> Result<Config> {
        Ok(self.values()?.config)
    }

    fn values(&self) -> Result<Values> {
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
        let values = values?;
        match &values.provider {
            Some(wanted) if PROVIDERS.iter().all(|provider| provider.name != wanted) => {
                let names =
                    PROVIDERS.iter().map(|provider| provider.name).collect::<Vec<_>>().join(", ");
                let text = format_args!(
                    "the provider {wanted:?} is unavailable: MATCHWIRE_PROVIDER accepts auto, {names} or fabric:NAME"
                );
                Err(Error::new(ErrorKind::Unavailable, text))
            }
            _ => Ok(values),
        }
    }

    pub(crate) fn pmix_library(&self) -> PathBuf {
        self.values().map_or(PMIX_LIBRARY.into(), |values| values.pmix_library)
    }

    fn alone(self, values: Values) -> Result<(Endpoint, Group)> {
        let membership = Membership { seed: random()?, rank: 0, size: 1, placement: None };
        Endpoint::open(self.assemble(values, membership)?)
    }

    fn assemble(self, mut values: Values, membership: Membership) -> Result<Setup> {
        let Membership { seed, rank, size, placement } = membership;
        let spans_nodes = placement.is_some_and(|placement| placement != Placement::Together);
        if let Some(Placement::Node(number)) = placement {
            values.node.get_or_insert_with(|| format!("the launcher's node {number}"));
        }
        let (job, secret) = seed.split_first_chunk().expect("the seed is longer than a job's id");
        let admission = Admission {
            id: EndpointId { job: u64::from_le_bytes(*job), rank },
            secret: self.secret.unwrap_or_else(|| Secret::new(secret)),
            budget: Budget::new(values.config.unexpected_budget),
        };
        let (mut providers, mut unavailable) = (Vec::<Box<dyn Provider>>::new(), Vec::new());
        values.fabric.is_local = placement == Some(Placement::Together);
        for Candidate { name, is_networked, open } in PROVIDERS {
            // A key has one window, which the best provider opens.
            values.fabric.opens_windows =
                providers.iter().all(|provider| !provider.limits().has_windows);
            match &values.provider {
                Some(only) if only != name => {}
                None if *is_networked && !spans_nodes && values.node.is_none() => {}
                // The peers that would have needed it get the reason in their error.
                None if *is_networked => match open(admission.clone(), &values) {
                    Ok(provider) => providers.push(provider),
                    Err(error) => unavailable.push(error),
                },
                _ => providers.push(open(admission.clone(), &values)?),
            }
        }
        let host = Box::new(System::new(&values)?);
        let node = matchwire_shm::node_id(values.node.as_deref().unwrap_or_default());
        let config = Config { node, ..values.config };
        Ok(Setup { config, admission, size, directory: None, providers, unavailable, host })
    }
}
