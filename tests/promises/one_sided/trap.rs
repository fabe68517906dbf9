//! Stops a rank exactly where it writes to a peer's segment, in the middle of a direct access.

use matchwire::{Match, Remote};
use nix::libc;
use rustix::process::Pid;

use crate::harness::{processes::eventually, *};

/// A segment this long starts on a page, and has whole pages of every size.
pub const LEN: usize = 4 * PAGE;
/// A word whose page lies within the segment.
pub const TRAPPED: usize = 2 * PAGE;
/// A multiple of every size of page.
const PAGE: usize = 64 << 10;

fn protect(byte: *mut libc::c_void, access: i32) {
    // SAFETY: the page is part of a segment, to which this process has no references.
    unsafe { libc::mprotect(byte.map_addr(|at| at & !(PAGE - 1)), PAGE, access) };
}

/// Has this process stop itself when it next writes to the word at [`TRAPPED`], and tells rank 0 its id.
pub fn set(r: &mut Rank, remote: Remote) {
    extern "C" fn stop(_: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
        // SAFETY: the call is safe in a handler, and the kernel has filled in `info`.
        let byte = unsafe {
            libc::raise(libc::SIGSTOP);
            (*info).si_addr()
        };
        // Whatever the control thread does on waking, it does before the write.
        std::thread::sleep(std::time::Duration::from_millis(100));
        protect(byte, libc::PROT_READ | libc::PROT_WRITE);
    }
    r.ep.send(r.world.peer(0), 3, &[std::process::id()]).unwrap();
    // SAFETY: the pointer is only used to find a page, and the handler has the form that the flag says.
    unsafe {
        let action = libc::sigaction {
            sa_sigaction: stop as *const () as usize,
            sa_flags: libc::SA_SIGINFO,
            ..std::mem::zeroed()
        };
        libc::sigaction(libc::SIGSEGV, &action, std::ptr::null_mut());
        protect(r.ep.remote_ptr(remote).unwrap().add(TRAPPED).cast(), libc::PROT_READ);
    }
}

/// On rank 0, waits until the rank that has set the trap has stopped in it.
pub fn await_victim(r: &mut Rank) -> Pid {
    let pid = r.ep.recv_vec::<i32>(Match::tag(3)).unwrap().0[0];
    eventually(|| {
        (procfs::process::Process::new(pid).ok()?.stat().ok()?.state == 'T').then_some(())
    });
    r.stage.raise("stopped");
    Pid::from_raw(pid).unwrap()
}
