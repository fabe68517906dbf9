//! Changes to the environment, which are sound only while the process has one thread.

/// Sets a variable, unless the process has other threads.
pub fn set_variable_if_alone(name: &str, value: &str) {
    // The directory has a link for each thread, and two more.
    if rustix::fs::stat("/proc/self/task").is_ok_and(|stat| stat.st_nlink == 3) {
        // SAFETY: there is no other thread that could be reading the environment.
        unsafe { std::env::set_var(name, value) };
    }
}
