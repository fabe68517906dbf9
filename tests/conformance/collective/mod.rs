//! Groups, collectives and windows.

mod failures;
pub mod forcing;
mod forms;
pub mod groups;
pub mod model;
mod options;
mod windows;
