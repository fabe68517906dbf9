//! Misuse of buffers that must not compile.
