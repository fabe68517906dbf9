//! Jobs under other launchers than our own.
