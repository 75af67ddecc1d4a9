//! Signal and exit handlers, which save the model's files before the program ends and explain a bus
//! error.
//!
//! Some of llama.cpp's programs handle Ctrl-C with `_exit`, and others do not handle it. So our
//! handler is installed in front of theirs. It must not block, as the interrupted thread may hold a
//! lock that saving needs. It therefore only asks the reporter threads to save. When they are done
//! they send the signal again, and our handler passes that one on. If they take too long, a
//! thread that touches no file does.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use libc::{SIG_DFL, SIG_IGN, SIGBUS, SIGHUP, SIGINT, SIGTERM, siginfo_t};
use moeplace_core::fork::Process;

use crate::weights::Mapping;

const TERMINATING_SIGNALS: [c_int; 3] = [SIGINT, SIGTERM, SIGHUP];
/// The longest wait for a save, beyond what saves have needed. A write can block for ever, and the
/// waiting thread may hold a lock that saving needs.
const PATIENCE: Duration = Duration::from_secs(4);
/// How often threads check whether the program is about to end.
pub const TICK: Duration = Duration::from_millis(25);

/// The milliseconds that the latest save took, and whether one has been given up.
static SAVE_MILLIS: AtomicU64 = AtomicU64::new(0);
static IS_STUCK: AtomicBool = AtomicBool::new(false);

/// By signal: the program's own action. Replaced entries are leaked, as a handler may still read
/// them.
static PROGRAM_ACTIONS: [AtomicPtr<libc::sigaction>; 32] =
    [const { AtomicPtr::new(null_mut()) }; 32];
/// The number of savers, of save requests, and of savers that have finished the latest request.
static SAVERS: AtomicUsize = AtomicUsize::new(0);
static REQUESTS: AtomicUsize = AtomicUsize::new(0);
static ANSWERS: AtomicUsize = AtomicUsize::new(0);
/// The signal that is held back until all savers have finished, or 0; and whether the next signal
/// to arrive is that one, sent again.
static HELD: AtomicI32 = AtomicI32::new(0);
static IS_RELEASED: AtomicBool = AtomicBool::new(false);
static SAVING_PROCESS: std::sync::OnceLock<Process> = std::sync::OnceLock::new();
/// The latest model's files: each one's address range, and the message to print if it is truncated.
/// Replaced lists are leaked, as a handler may still read them.
static MAPPED: AtomicPtr<Vec<(Range<usize>, String)>> = AtomicPtr::new(null_mut());

type Handler = unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// The registration of a thread that saves files when the program exits.
pub struct Saver {
    answered: AtomicUsize,
}

/// A pending request to save. Dropping it reports that the files are saved.
pub struct Request;

impl Saver {
    pub fn new() -> Self {
        static AT_EXIT: Once = Once::new();
        // SAFETY: the plug-in is never unloaded.
        AT_EXIT.call_once(|| _ = unsafe { libc::atexit(wait_for_savers) });
        SAVING_PROCESS.get_or_init(Process::current);
        SAVERS.fetch_add(1, SeqCst);
        Self { answered: AtomicUsize::new(REQUESTS.load(SeqCst)) }
    }

    /// Returns a request if a save is due.
    pub fn request(&self) -> Option<Request> {
        let requests = REQUESTS.load(SeqCst);
        (self.answered.swap(requests, SeqCst) != requests).then(|| Request)
    }
}

/// From now on, the files are saved before a signal ends the program.
pub fn guard() -> std::io::Result<()> {
    static IS_STARTED: AtomicBool = AtomicBool::new(false);
    let work = || {
        block_on_this_thread();
        loop {
            // The program may install its own handlers at any time.
            for signal in TERMINATING_SIGNALS {
                chain_handler(signal, save_first);
            }
            if !wait_until(|| HELD.load(SeqCst) == 0) {
                release();
            }
            std::thread::sleep(TICK);
        }
    };
    if !IS_STARTED.swap(true, SeqCst) {
        std::thread::Builder::new().name("moeplace-signal".into()).spawn(work)?;
    }
    Ok(())
}

/// If the program's handler called `exit` on a thread that saves, that would wait for itself.
pub fn block_on_this_thread() {
    // SAFETY: the set is initialised by `sigemptyset`, and the mask is this thread's own.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&raw mut set);
        for signal in TERMINATING_SIGNALS {
            libc::sigaddset(&raw mut set, signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const set, null_mut());
    }
}

/// A long trace takes longer to save, so it is waited for longer.
pub fn note_save(time: Duration) {
    SAVE_MILLIS.store(time.as_millis() as u64, SeqCst);
    IS_STUCK.store(false, SeqCst);
}

/// Waits until a save `is_done`. Returns false if that takes too long, or has done so before.
pub fn wait_until(is_done: impl Fn() -> bool) -> bool {
    let end = Instant::now() + PATIENCE + 3 * Duration::from_millis(SAVE_MILLIS.load(SeqCst));
    while !is_done() {
        if IS_STUCK.fetch_or(Instant::now() > end, SeqCst) {
            return false;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    true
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

/// Installs a `SIGBUS` handler that names the file. Reading a mapped file that was truncated raises
/// that signal, which by itself gives no cause.
pub fn explain_cut_files(mappings: &[Mapping]) {
    let message = |Mapping { path, addresses }: &Mapping| {
        let line = format!(
            "moeplace: {}: it was cut, or its disk failed, while the model was running\n",
            path.display()
        );
        (addresses.clone(), line)
    };
    MAPPED.store(Box::into_raw(Box::new(mappings.iter().map(message).collect())), SeqCst);
    chain_handler(SIGBUS, explain);
}

/// Installs `handler` for a `signal` that is not ignored, and remembers the program's own action.
fn chain_handler(signal: c_int, handler: Handler) {
    // SAFETY: zeros are a valid action, and the handlers do only what a handler may.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, null(), &raw mut action);
        if ![SIG_IGN, handler as usize].contains(&action.sa_sigaction) {
            PROGRAM_ACTIONS[signal as usize].store(Box::into_raw(Box::new(action)), SeqCst);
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
    let is_saving_process = SAVING_PROCESS.get().is_some_and(|process| process.is_current());
    if is_saving_process {
        ANSWERS.store(0, SeqCst);
        REQUESTS.fetch_add(1, SeqCst);
    }
    is_saving_process
}

fn is_saved() -> bool {
    ANSWERS.load(SeqCst) >= SAVERS.load(SeqCst)
}

pub extern "C" fn wait_for_savers() {
    if ask_savers() {
        wait_until(is_saved);
    }
}

fn release_if_saved() {
    if is_saved() {
        release();
    }
}

fn release() {
    if let signal @ 1.. = HELD.swap(0, SeqCst) {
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
    /// Every compute thread hits the same fault, but only the first prints the message.
    static IS_EXPLAINED: AtomicBool = AtomicBool::new(false);
    // SAFETY: a bus error comes with its address, and `MAPPED` was set before this handler was.
    unsafe {
        let address = (*info).si_addr().addr();
        if let Some((_, line)) =
            (*MAPPED.load(SeqCst)).iter().find(|(mapped, _)| mapped.contains(&address))
        {
            if IS_EXPLAINED.swap(true, SeqCst) {
                std::thread::sleep(2 * PATIENCE);
            } else {
                libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len());
                wait_for_savers();
            }
        }
        pass_on(signal, info, context);
    }
}

/// # Safety
/// It must be called from the handler that [`chain_handler`] installed, with its arguments.
unsafe fn pass_on(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the action was stored before the handler was installed, and its flags say which kind
    // of function it has. A signal that is raised again is delivered when this handler returns.
    unsafe {
        let theirs = &*PROGRAM_ACTIONS[signal as usize].load(SeqCst);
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
