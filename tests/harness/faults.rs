//! Fails one system call of the C libraries under a provider, by standing in for libc's functions.

use std::sync::atomic::{AtomicI64, Ordering};

use nix::libc::{self, c_long};

static COUNTDOWN: AtomicI64 = AtomicI64::new(0);

/// Has the call numbered `step` from now fail, or with 0 none. Returns whether the last one has.
pub fn fail_at(step: usize) -> bool {
    COUNTDOWN.swap(step as i64, Ordering::SeqCst) <= 0
}

fn is_due() -> bool {
    let is_due = COUNTDOWN.fetch_sub(1, Ordering::SeqCst) == 1;
    if is_due {
        nix::errno::Errno::EIO.set();
    }
    is_due
}

/// Each argument, and the result, fits a register.
macro_rules! stand_in {
    ($($name:ident: $number:ident($($argument:ident),*) $($padding:literal)*;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(file: libc::c_int, $($argument: c_long),*) -> c_long {
            // SAFETY: it is the call that was asked for.
            if file > 2 && is_due() { -1 } else { unsafe { libc::syscall(libc::$number, file as c_long $(, $argument)* $(, $padding as c_long)*) } }
        }
    )*};
}

stand_in! {
    write: SYS_write(a, b);
    ioctl: SYS_ioctl(a, b);
    connect: SYS_connect(a, b);
    accept4: SYS_accept4(a, b, c);
    send: SYS_sendto(a, b, c) 0 0;
    sendmsg: SYS_sendmsg(a, b);
}
