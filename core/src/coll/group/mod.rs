//! Groups of ranks: who is in one, how new ones are agreed, and how one is revoked when it fails.
//!
//! Nothing here knows how a collective runs.

mod creation;
mod farewell;
mod handle;
mod id;
mod members;
mod names;
mod naming;
mod news;
mod revocation;
mod roster;
mod state;
mod table;
mod topology;

pub(crate) use creation::Rule;
pub(super) use creation::{GroupCreation, Next, Pooling};
pub(super) use farewell::Farewells;
pub use handle::{Group, NewAgreement, NewGroup};
pub(super) use id::{GroupId, Usage};
pub(super) use members::Members;
pub(super) use naming::{Claim, Made, Naming, no_room};
pub(super) use news::{GroupUpdate, GroupUpdates, News, Standing, Subject};
pub(super) use revocation::{Cause, Report, Revocation, absentees};
pub(super) use state::{GroupState, Record};
pub(super) use table::GroupTable;
pub use table::MAX_GROUPS;
pub(super) use topology::Topology;
