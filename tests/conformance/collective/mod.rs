//! Groups, collectives and windows.

mod failures;
mod forms;
pub mod groups;
pub mod model;
mod windows;
