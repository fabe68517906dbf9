//! Joins the job that a launcher started this process in.

mod pmi;

pub(crate) use pmi::Pmi;

/// Whether a launcher started this process, so that [`init`](crate::init) would join its job.
pub fn is_launched() -> bool {
    pmi::is_offered()
}
