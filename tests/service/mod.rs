//! Long-running services: handles, listening, and peers that come and go.

mod churn;
mod door;
mod foreign;
mod futures;
mod killing;
mod streams;
