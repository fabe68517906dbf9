//! What only real processes on a real kernel can show.

mod interrupted;
mod machine;
mod rdma;
mod steady;
mod strangers;
