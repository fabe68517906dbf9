//! What only real processes on a real kernel can show.

mod fabric;
mod interrupted;
mod machine;
mod networks;
mod offload;
mod rails;
mod rdma;
mod steady;
mod strangers;
mod tcp;
