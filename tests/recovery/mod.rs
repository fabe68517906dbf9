//! Going on after a failure: revoking, agreeing, shrinking, forming groups, roll calls and windows.

mod agreeing;
mod forming;
mod killing;
mod revoking;
mod roll_calls;
mod starting;
mod windows;
