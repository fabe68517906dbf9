//! What is asked of the operating system: limits, randomness, and what a fork inherits.

mod cgroup;
mod environment;
mod fork;
mod limits;
mod machine;

pub(crate) use cgroup::MemoryLimits;
pub use environment::set_variable_if_alone;
pub use fork::ParentOnly;
pub(crate) use limits::{has_descriptors_to_spare, largest_file};
pub use limits::{raise_descriptor_limit, with_descriptor, with_file_size};
pub use machine::{is_on_this_numa_node, line_rate, random, registration_failed};
