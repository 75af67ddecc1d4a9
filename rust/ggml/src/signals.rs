//! What must happen before the program ends: its files are saved, and a crash gets its cause.
//!
//! Some of llama.cpp's programs answer Ctrl-C with `_exit`, and others do not answer it. So a handler
//! is kept in front of theirs. It must not wait, as its thread may hold a lock that saving needs. So it
//! only asks the reporter threads to save. They then send the signal again, and that one is passed on.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicUsize};
use std::time::Duration;

use libc::{SIG_DFL, SIG_IGN, SIGBUS, SIGHUP, SIGINT, SIGTERM, siginfo_t};
use moeplace_core::fork::Process;

use crate::model::Mapping;

const ENDING: [c_int; 3] = [SIGINT, SIGTERM, SIGHUP];
/// The wait for a save is at most this many milliseconds: the thread that waits may hold its lock.
const PATIENCE: u32 = 5000;

/// By signal: the program's own action. Those that are replaced are leaked, as a handler may read them.
static THEIRS: [AtomicPtr<libc::sigaction>; 32] = [const { AtomicPtr::new(null_mut()) }; 32];
/// How many savers there are, how often they have been asked, and how many have answered since.
static SAVERS: AtomicUsize = AtomicUsize::new(0);
static REQUESTS: AtomicUsize = AtomicUsize::new(0);
static ANSWERS: AtomicUsize = AtomicUsize::new(0);
/// The signal that is held back until all have answered, or 0; and whether the next one is that.
static HELD: AtomicI32 = AtomicI32::new(0);
static IS_RELEASED: AtomicBool = AtomicBool::new(false);
static SAVING_PROCESS: std::sync::OnceLock<Process> = std::sync::OnceLock::new();
/// The latest model's files: where each is mapped, and what to say if it is cut. Leaked likewise.
static MAPPED: AtomicPtr<Vec<(Range<usize>, String)>> = AtomicPtr::new(null_mut());

type Handler = unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// A thread that saves files when the program exits.
pub struct Saver {
    guards_signals: bool,
    answered: AtomicUsize,
}

/// Dropping it says that the files are saved.
pub struct Request;

impl Saver {
    pub fn new(guards_signals: bool) -> Self {
        static AT_EXIT: Once = Once::new();
        // SAFETY: the plug-in is never unloaded.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(wait_for_savers) });
        SAVING_PROCESS.get_or_init(Process::current);
        SAVERS.fetch_add(1, SeqCst);
        Self { guards_signals, answered: AtomicUsize::new(REQUESTS.load(SeqCst)) }
    }

    /// Keeps the program's handlers off the calling thread, where an `exit` would wait for itself.
    pub fn take_this_thread(&self) {
        if self.guards_signals {
            // SAFETY: the set is initialised by `sigemptyset`, and the mask is this thread's own.
            unsafe {
                let mut set = std::mem::zeroed();
                libc::sigemptyset(&raw mut set);
                for signal in ENDING {
                    libc::sigaddset(&raw mut set, signal);
                }
                libc::pthread_sigmask(libc::SIG_BLOCK, &raw const set, null_mut());
            }
        }
    }

    /// To be called often, as the program may install its own handlers at any time.
    pub fn request(&self) -> Option<Request> {
        for signal in ENDING.into_iter().filter(|_| self.guards_signals) {
            go_in_front(signal, save_first);
        }
        let requests = REQUESTS.load(SeqCst);
        (self.answered.swap(requests, SeqCst) != requests).then(|| Request)
    }
}

impl Drop for Saver {
    fn drop(&mut self) {
        SAVERS.fetch_sub(1, SeqCst);
        release_if_saved();
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        ANSWERS.fetch_add(1, SeqCst);
        release_if_saved();
    }
}

/// Reading a mapped file past its new end is a bus error, which would not name the file.
pub fn explain_cut_files(mappings: &[Mapping]) {
    let message = |Mapping { path, addresses }: &Mapping| {
        let line = format!(
            "moeplace: {}: it was cut, or its disk failed, while the model was running\n",
            path.display()
        );
        (addresses.clone(), line)
    };
    MAPPED.store(Box::into_raw(Box::new(mappings.iter().map(message).collect())), SeqCst);
    go_in_front(SIGBUS, explain);
}

/// Makes `handler` the action for a `signal` that is not ignored, and keeps the program's.
fn go_in_front(signal: c_int, handler: Handler) {
    // SAFETY: zeros are a valid action, and the handlers do only what a handler may.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, null(), &raw mut action);
        if ![SIG_IGN, handler as usize].contains(&action.sa_sigaction) {
            THEIRS[signal as usize].store(Box::into_raw(Box::new(action)), SeqCst);
            // A program without a handler does not expect its calls to be interrupted.
            if action.sa_sigaction == SIG_DFL {
                action.sa_flags |= libc::SA_RESTART;
            }
            action.sa_sigaction = handler as usize;
            action.sa_flags |= libc::SA_SIGINFO;
            libc::sigaction(signal, &raw const action, null_mut());
        }
    }
}

/// Returns false in a forked child, which has no savers.
fn ask_savers() -> bool {
    let are_here = SAVING_PROCESS.get().is_some_and(|process| process.is_current());
    if are_here {
        ANSWERS.store(0, SeqCst);
        REQUESTS.fetch_add(1, SeqCst);
    }
    are_here
}

fn is_saved() -> bool {
    ANSWERS.load(SeqCst) >= SAVERS.load(SeqCst)
}

extern "C" fn wait_for_savers() {
    if ask_savers() {
        for _ in (0..PATIENCE).take_while(|_| !is_saved()) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

fn release_if_saved() {
    if is_saved()
        && let signal @ 1.. = HELD.swap(0, SeqCst)
    {
        IS_RELEASED.store(true, SeqCst);
        // SAFETY: neither call touches memory, and a handler may make both.
        unsafe { libc::kill(libc::getpid(), signal) };
    }
}

unsafe extern "C" fn save_first(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    if IS_RELEASED.swap(false, SeqCst) || !ask_savers() {
        // SAFETY: these are the kernel's arguments for this signal.
        unsafe { pass_on(signal, info, context) }
    } else {
        HELD.store(signal, SeqCst);
        release_if_saved();
    }
}

unsafe extern "C" fn explain(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    /// Every thread that computes meets the same fault.
    static IS_EXPLAINED: AtomicBool = AtomicBool::new(false);
    // SAFETY: a bus error comes with its address, and `MAPPED` was set before this handler was.
    unsafe {
        let address = (*info).si_addr().addr();
        if let Some((_, line)) =
            (*MAPPED.load(SeqCst)).iter().find(|(mapped, _)| mapped.contains(&address))
        {
            if IS_EXPLAINED.swap(true, SeqCst) {
                std::thread::sleep(Duration::from_millis(PATIENCE.into()));
            } else {
                libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len());
                wait_for_savers();
            }
        }
        pass_on(signal, info, context);
    }
}

/// # Safety
/// It must be called from the handler that [`go_in_front`] installed, with its arguments.
unsafe fn pass_on(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the action was stored before the handler was installed, and its flags say which kind
    // of function it has. A signal that is raised again is delivered when this handler returns.
    unsafe {
        let theirs = &*THEIRS[signal as usize].load(SeqCst);
        if theirs.sa_sigaction == SIG_DFL {
            libc::signal(signal, SIG_DFL);
            libc::raise(signal);
        } else if theirs.sa_flags & libc::SA_SIGINFO != 0 {
            std::mem::transmute::<usize, Handler>(theirs.sa_sigaction)(signal, info, context);
        } else {
            std::mem::transmute::<usize, unsafe extern "C" fn(c_int)>(theirs.sa_sigaction)(signal);
        }
    }
}
