//! Long-running services: handles, listening, and peers that come and go.

pub mod churn;
mod clients;
mod door;
mod foreign;
pub mod futures;
mod streams;
mod tasks;
