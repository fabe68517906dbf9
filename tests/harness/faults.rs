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
    connect: SYS_connect(a, b);
    accept4: SYS_accept4(a, b, c);
    send: SYS_sendto(a, b, c) 0 0;
    sendmsg: SYS_sendmsg(a, b);
}

/// Destroying a queue pair is spared. It can fail only for one in a multicast group, and nothing could then
/// release the queues that it uses. The call that loses a crossing destroys its own in mid-handshake.
#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(file: libc::c_int, request: c_long, argument: *const u16) -> c_long {
    const RDMA_VERBS_IOCTL: u32 = 0xc018_1b01;
    const OBJECT_AND_METHOD: [u16; 2] = [4, 1];
    // SAFETY: that request's argument starts with its length, object and method. It is the call that was
    // asked for.
    unsafe {
        let is_spared = request as u32 == RDMA_VERBS_IOCTL
            && argument.add(1).cast::<[u16; 2]>().read() == OBJECT_AND_METHOD;
        match file > 2 && !is_spared && is_due() {
            true => -1,
            false => libc::syscall(libc::SYS_ioctl, file as c_long, request, argument),
        }
    }
}
