//! This process: its age, its memory and its signals.

use std::fs;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use crate::tensor::ByteSize;

/// The kernel's start time will not do: it is that of the fork, and `cargo run` builds for minutes before its `exec`.
static START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Seconds since `main` began, which calls this first.
pub fn age() -> f64 {
    START.elapsed().as_secs_f64()
}

pub fn peak_resident() -> Option<ByteSize> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes: u64 = status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()?;
    Some(ByteSize(kibibytes * 1024))
}

/// From now on the first SIGTERM is only noted. The function says whether it has come.
pub fn defer_termination() -> impl Fn() -> bool + Send {
    static HAS_COME: AtomicBool = AtomicBool::new(false);
    extern "C" fn note(_: libc::c_int) {
        HAS_COME.store(true, Ordering::Relaxed);
        // SAFETY: it is async-signal-safe.
        unsafe { libc::signal(libc::SIGTERM, libc::SIG_DFL) };
    }
    // SAFETY: the handler has the signature of one.
    unsafe { libc::signal(libc::SIGTERM, note as *const () as libc::sighandler_t) };
    || HAS_COME.load(Ordering::Relaxed)
}

/// It must come before any thread is started.
pub fn handle_signals() {
    exit_on_ctrl_c();
    // SAFETY: there is no handler. A write past `ulimit -f` then fails like one to a full disk, and is cleaned up.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    explain_bus_errors();
}

/// A step on the CPU can take minutes, so Ctrl-C does not wait for one. It waits only for a file being written.
///
/// NVRTC replaces any handler while it compiles, so every thread blocks the signal and one waits for it.
fn exit_on_ctrl_c() {
    // SAFETY: all zeros is the empty set, and the pointers are to a live local.
    let interrupt = unsafe {
        let mut set = std::mem::zeroed();
        libc::sigaddset(&mut set, libc::SIGINT);
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
        set
    };
    std::thread::spawn(move || {
        // SAFETY: the pointers are to live locals.
        while unsafe { libc::sigwait(&interrupt, &mut 0) } != 0 {}
        let _no_partial_file = crate::files::stop_writing();
        super::console::clear();
        // SAFETY: it has no preconditions. `exit` would tear down the driver under the threads that are still using it.
        unsafe { libc::_exit(super::INTERRUPTED.into()) }
    });
}

/// A mapped file that is cut short, or whose disk fails, raises SIGBUS where a read would return an error.
fn explain_bus_errors() {
    extern "C" fn explain(_: libc::c_int) {
        let message = "error: a model file was cut short or became unreadable while it was in use. Check its disk\n";
        // SAFETY: both functions are async-signal-safe.
        unsafe {
            libc::write(libc::STDERR_FILENO, message.as_ptr().cast(), message.len());
            libc::_exit(super::FAILURE.into());
        }
    }
    // SAFETY: the handler has the signature of one.
    unsafe { libc::signal(libc::SIGBUS, explain as *const () as libc::sighandler_t) };
}
