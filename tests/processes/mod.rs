//! What only real processes on a real kernel can show.

mod fabric;
mod interrupted;
mod machine;
mod networks;
mod offload;
mod parking;
mod rails;
mod rdma;
mod stand_ins;
mod steady;
mod strangers;
mod tcp;
