//! Follows llama.cpp's loading of a model, to keep it from reading the experts into memory.
//!
//! 1. llama.cpp offers the device each weight that stays in host memory.
//! 2. It maps the files (`mmap`), and tells the kernel to read all of them (`posix_madvise`). Those
//!    two calls are redirected here, as is the `munmap` that frees the model.
//! 3. It asks the device for a buffer over the claimed weights. By then all files are known.
//! 4. It makes a context. Only that shows which GPUs it uses, so the cache is made last.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::fs::{self, File};
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex};
use std::thread::{self, ThreadId};

use moeplace_core::checkpoint::Checkpoint;
use moeplace_core::size::Size;

use crate::api::Library;
use crate::faults::{guarded, lock, say, stop};
use crate::gpus::Gpu;
use crate::imports::{Object, page_size};
use crate::model::Model;
use crate::report::Reporter;
use crate::settings::Settings;
use crate::weights::{Mapping, Weights};
use crate::{registry, signals};

/// The range of one `posix_madvise` call. The kernel reads at most its read-ahead size per call,
/// which is seldom less than this.
const ADVICE_BYTES: usize = 128 << 10;

/// Which models to serve.
pub enum Scope {
    /// Any model that the program loads while no other is being served. An error ends the program.
    Program,
    /// The next model that this thread loads. An error fails that load.
    Thread(ThreadId),
}

#[derive(Default)]
struct Loader {
    wanted: Option<(Scope, Settings)>,
    /// The weights that llama.cpp offered, and whether the device claimed each.
    in_host: HashMap<String, bool>,
    /// The files mapped so far, and the ranges that llama.cpp asked the kernel to read.
    files: Vec<(Mapping, File)>,
    advice: Vec<Range<usize>>,
    /// A model that waits for its first context, and the GPUs that have got a back end since.
    loaded: Option<Weights>,
    gpus: Vec<Gpu>,
    /// Whether the user has been told that this model has nothing to serve.
    has_told: bool,
    latest_id: u64,
    /// In a thread's scope: the id of the model that it has loaded, or why it could not.
    outcome: Option<Result<u64, String>>,
}

static LOADER: LazyLock<Mutex<Loader>> = LazyLock::new(Mutex::default);

/// Redirects the calls of the library that loads models.
pub fn redirect(library: Library) -> Result<(), String> {
    let loader = library.find(c"llama_model_load_from_file")?.addr();
    let objects = Object::all();
    // SAFETY: the library is the one that calls the plug-in, and the signatures are libc's.
    let is_done =
        objects.iter().find(|object| object.contains(loader)).is_some_and(|object| unsafe {
            (object.redirect(c"mmap", map as _) | object.redirect(c"mmap64", map as _))
                && object.redirect(c"posix_madvise", advise as _)
                && object.redirect(c"munmap", unmap as _)
        });
    is_done
        .then_some(())
        .ok_or("this llama.cpp is not supported: it maps files in another way".into())
}

pub fn start(scope: Scope, settings: Settings) {
    let loader = &mut *lock(&LOADER);
    *loader = Loader {
        wanted: Some((scope, settings)),
        latest_id: loader.latest_id,
        ..Loader::default()
    };
}

/// Ends a thread's scope. There is no outcome if its model had nothing to serve.
pub fn finish() -> Option<Result<u64, String>> {
    let mut loader = lock(&LOADER);
    (loader.wanted, loader.loaded) = (None, None);
    loader.outcome.take()
}

/// Records a weight that will be in host memory. Returns whether the device may claim it.
pub fn offer(name: &str, is_experts: bool) -> bool {
    let mut loader = lock(&LOADER);
    let is_wanted = loader.settings().is_some();
    if is_wanted {
        *loader.in_host.entry(name.to_owned()).or_default() |= is_experts;
    }
    is_wanted && is_experts
}

/// Once all of a model's files are mapped. Returns whether its load may go on.
pub fn end_mapping() -> bool {
    let mut loader = lock(&LOADER);
    loader.settings().is_none()
        || loader.files.is_empty()
        || loader.open_files().map_err(|cause| loader.fail(cause)).is_ok()
}

pub fn note_gpu(gpu: Gpu) {
    let mut loader = lock(&LOADER);
    if loader.loaded.is_some() {
        loader.gpus.push(gpu);
    }
}

/// Serves the model that has been loaded, if any. Returns whether its context may be made.
pub fn begin_context() -> bool {
    let mut loader = lock(&LOADER);
    if !loader.is_its_thread() {
        return true;
    }
    // These may be of a model that was only loaded to measure it, as `--fit` does.
    loader.in_host.clear();
    loader.has_told = false;
    let Some(weights) = loader.loaded.take() else { return true };
    loader.serve(weights).map_err(|cause| loader.fail(cause)).is_ok()
}

/// Whether llama.cpp may copy weights into the device's memory. It may not once experts are
/// claimed, as those must stay memory-mapped.
pub fn allows_copy() -> bool {
    let mut loader = lock(&LOADER);
    let has_claims = loader.has_claimed_experts();
    if has_claims {
        loader.fail(
            "llama.cpp is about to read all experts into memory: it must map the model's files"
                .into(),
        );
    }
    !has_claims
}

impl Loader {
    fn is_its_thread(&self) -> bool {
        match self.wanted {
            Some((Scope::Thread(thread), _)) => thread == thread::current().id(),
            _ => self.is_program(),
        }
    }

    /// The settings, if a model that this thread loads now is to be served.
    fn settings(&self) -> Option<&Settings> {
        let is_first = self.loaded.is_none()
            && if self.is_program() {
                registry::entries().is_empty()
            } else {
                self.outcome.is_none()
            };
        self.wanted.as_ref().filter(|_| is_first && self.is_its_thread()).map(|(_, own)| own)
    }

    fn is_program(&self) -> bool {
        matches!(self.wanted, Some((Scope::Program, _)))
    }

    fn has_claimed_experts(&self) -> bool {
        self.in_host.iter().any(|(name, &is_claimed)| is_claimed && name.contains("_exps"))
    }

    fn fail(&mut self, cause: String) {
        if self.is_program() {
            stop(cause);
        }
        self.outcome = Some(Err(cause));
    }

    /// Whether a file that is being mapped has to do with claimed experts.
    fn takes_file(&mut self) -> bool {
        let is_wanted = self.settings().is_some();
        let has_claims = self.in_host.values().any(|&is_claimed| is_claimed);
        if is_wanted && !has_claims && !std::mem::replace(&mut self.has_told, true) {
            say(
                "this model has no routed experts in host memory, so it runs as it would without moeplace",
            );
        }
        is_wanted && has_claims
    }

    /// Opens the very `file` that was mapped, whatever has become of its name.
    fn add_file(&mut self, file: c_int, addresses: Range<usize>) -> Result<(), String> {
        let link = format!("/proc/self/fd/{file}");
        let opened = fs::read_link(&link).and_then(|path| Ok((path, File::open(&link)?)));
        let (path, file) = opened.map_err(|error| format!("{link}: {error}"))?;
        self.files.push((Mapping { path, addresses }, file));
        Ok(())
    }

    /// Finds the experts in the mapped files, and has the kernel read the rest.
    fn open_files(&mut self) -> Result<(), String> {
        let (mappings, files): (Vec<Mapping>, Vec<_>) = self.files.drain(..).unzip();
        let (in_host, advice) =
            (std::mem::take(&mut self.in_host), std::mem::take(&mut self.advice));
        let named = mappings.iter().map(|mapping| mapping.path.clone()).zip(files).collect();
        let found = Checkpoint::from_open_files(named).map_err(|error| error.to_string()).and_then(
            |checkpoint| {
                Weights::new(checkpoint, mappings, &in_host)
                    .ok_or("they are of an unknown kind".into())
            },
        );
        let weights = match found {
            Ok(weights) => weights,
            Err(cause) => {
                say(format_args!(
                    "WARNING: no expert is cached, and all are left to the page cache: {cause}"
                ));
                advice.iter().for_each(read_ahead);
                return Ok(());
            }
        };
        if let bytes @ 1.. = weights.uncached_bytes {
            say(format_args!(
                "{} of experts cannot be cached, and count as other weights",
                Size(bytes)
            ));
        }
        weights.set_stacks_apart();
        for own in weights.ranges_to_read() {
            let shared = advice.iter().map(|all| all.start.max(own.start)..all.end.min(own.end));
            shared.for_each(|addresses| read_ahead(&addresses));
        }
        weights.watch().map_err(|error| error.to_string())?;
        signals::explain_cut_files(&weights.mappings);
        (self.loaded, self.gpus) = (Some(weights), Vec::new());
        Ok(())
    }

    fn serve(&mut self, weights: Weights) -> Result<(), String> {
        let Some((_, settings)) = &self.wanted else { return Ok(()) };
        let model = Arc::new(Model::new(settings, weights, &self.gpus, self.is_program())?);
        let reporter = Reporter::start(&model)?;
        self.latest_id += 1;
        self.outcome = Some(Ok(self.latest_id));
        registry::add(self.latest_id, model, reporter);
        Ok(())
    }
}

/// Asks the kernel to read the mapped files at these `addresses`. If this were left to page faults,
/// read-around would also pull in the experts next to each weight.
fn read_ahead(addresses: &Range<usize>) {
    let first_page = addresses.start / page_size() * page_size();
    for piece in (first_page..addresses.end).step_by(ADVICE_BYTES).filter(|_| !addresses.is_empty())
    {
        let len = ADVICE_BYTES.min(addresses.end - piece);
        // SAFETY: this advice changes no memory.
        unsafe { libc::posix_madvise(piece as *mut c_void, len, libc::POSIX_MADV_WILLNEED) };
    }
}

unsafe extern "C" fn map(
    hint: *mut c_void,
    len: usize,
    access: c_int,
    flags: c_int,
    file: c_int,
    offset: i64,
) -> *mut c_void {
    guarded(libc::MAP_FAILED, || {
        let mut loader = lock(&LOADER);
        let is_model = file >= 0 && offset == 0 && access == libc::PROT_READ && loader.takes_file();
        let flags = if is_model { flags & !libc::MAP_POPULATE } else { flags };
        // SAFETY: it is llama.cpp's own call, without a hint.
        let start = unsafe { libc::mmap(hint, len, access, flags, file, offset) };
        if is_model
            && start != libc::MAP_FAILED
            && let Err(cause) = loader.add_file(file, start.addr()..start.addr() + len)
        {
            loader.fail(cause);
            // SAFETY: nobody else knows the mapping yet.
            unsafe { libc::munmap(start, len) };
            return libc::MAP_FAILED;
        }
        start
    })
}

unsafe extern "C" fn advise(start: *mut c_void, len: usize, advice: c_int) -> c_int {
    let is_handled = advice == libc::POSIX_MADV_WILLNEED
        && guarded(false, || {
            let (mut loader, addresses) = (lock(&LOADER), start.addr()..start.addr() + len);
            let has_start = |mapping: &Mapping| mapping.addresses.contains(&addresses.start);
            let is_ours = loader.files.iter().any(|(mapping, _)| has_start(mapping));
            if is_ours {
                loader.advice.push(addresses);
            }
            is_ours
        });
    // SAFETY: it is llama.cpp's own call.
    if is_handled { 0 } else { unsafe { libc::posix_madvise(start, len, advice) } }
}

unsafe extern "C" fn unmap(start: *mut c_void, len: usize) -> c_int {
    guarded((), || {
        let addresses = start.addr()..start.addr() + len;
        let mut loader = lock(&LOADER);
        loader.files.retain(|(mapping, _)| !addresses.contains(&mapping.addresses.start));
        loader.loaded.take_if(|weights| weights.has_stack_in(&addresses));
        drop(loader);
        registry::remove(&addresses);
    });
    // SAFETY: it is llama.cpp's own call.
    unsafe { libc::munmap(start, len) }
}
