//! Intercepts llama.cpp's model loading, to keep it from reading the experts into memory.
//!
//! llama.cpp first asks the device about each weight that stays in host memory. Then it maps the
//! files (`mmap`), and tells the kernel to read all of them (`posix_madvise`). Those two calls are
//! redirected here, as is the `munmap` that frees the model.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::fs;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, LazyLock, Mutex};
use std::thread::{self, ThreadId};

use moeplace_core::checkpoint::{Checkpoint, shard_count};

use crate::api::Library;
use crate::faults::{guarded, lock, say, stop};
use crate::imports::{Object, page_size};
use crate::model::{Mapping, Model};
use crate::report::Reporter;
use crate::settings::Settings;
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
    /// The shards mapped so far, and the ranges that llama.cpp asked the kernel to read. Both are
    /// held until a split model's last shard is mapped.
    mappings: Vec<Mapping>,
    advice: Vec<Range<usize>>,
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
    loader.wanted = None;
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

/// Forgets the offered weights of a model that was only loaded to measure it, as `--fit` does.
pub fn forget_offers() {
    lock(&LOADER).in_host.clear();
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
    fn settings(&self) -> Option<&Settings> {
        let (scope, settings) = self.wanted.as_ref()?;
        let applies = match scope {
            Scope::Program => registry::entries().is_empty(),
            Scope::Thread(thread) => *thread == thread::current().id() && self.outcome.is_none(),
        };
        applies.then_some(settings)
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

    /// Records a mapped `file`, and sets the model up if this is its last shard.
    fn add_file(&mut self, file: c_int, addresses: Range<usize>) -> Result<(), String> {
        let link = format!("/proc/self/fd/{file}");
        let path = fs::read_link(&link).map_err(|error| format!("{link}: {error}"))?;
        let [open, named] = [link.as_ref(), path.as_path()]
            .map(|path| fs::metadata(path).ok().map(|file| file.ino()));
        if open != named {
            return Err(format!("{}: it was replaced while it was being loaded", path.display()));
        }
        let count = shard_count(&path).map_err(|error| error.to_string());
        self.mappings.push(Mapping { path, addresses });
        if count.as_ref().is_ok_and(|&count| self.mappings.len() < count) {
            return Ok(());
        }

        let mappings = std::mem::take(&mut self.mappings);
        let paths: Vec<_> = mappings.iter().map(|mapping| mapping.path.clone()).collect();
        let opened =
            count.and_then(|_| Checkpoint::from_shards(paths).map_err(|error| error.to_string()));
        let Some(settings) = self.settings() else { return Ok(()) };
        let model = match opened {
            Ok(checkpoint) => Model::new(settings, checkpoint, mappings, &self.in_host)?,
            Err(cause) if self.has_claimed_experts() => return Err(cause),
            Err(_) => None,
        };
        self.in_host.clear();
        match model {
            Some(model) => self.serve(Arc::new(model))?,
            None => say(
                "this model has no routed experts in host memory, so it runs as it would without moeplace",
            ),
        }
        self.advice.drain(..).for_each(|addresses| read_ahead(&addresses));
        Ok(())
    }

    fn serve(&mut self, model: Arc<Model>) -> Result<(), String> {
        let reporter = Reporter::start(&model, self.is_program())?;
        signals::explain_cut_files(&model.mappings);
        self.latest_id += 1;
        self.outcome = Some(Ok(self.latest_id));
        registry::add(self.latest_id, model, reporter);
        Ok(())
    }
}

/// Asks the kernel to read the mapped files at these `addresses`, except for the ranges that should
/// stay on disk. If this were left to page faults, read-around would also pull in the experts next
/// to each weight.
fn read_ahead(addresses: &Range<usize>) {
    let mut skipped: Vec<_> =
        registry::entries().iter().flat_map(|entry| entry.model.unread_ranges()).collect();
    skipped.retain(|range| range.start < addresses.end && addresses.start < range.end);
    skipped.push(addresses.end..addresses.end);
    let page = page_size();
    let mut start = addresses.start;
    for gap in skipped {
        if start < gap.start {
            for piece in (start / page * page..gap.start).step_by(ADVICE_BYTES) {
                let len = ADVICE_BYTES.min(gap.start - piece);
                // SAFETY: this advice changes no memory.
                unsafe {
                    libc::posix_madvise(piece as *mut c_void, len, libc::POSIX_MADV_WILLNEED)
                };
            }
        }
        start = gap.end;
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
        let is_model =
            file >= 0 && offset == 0 && access == libc::PROT_READ && loader.settings().is_some();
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
            if loader.mappings.iter().any(has_start) {
                loader.advice.push(addresses);
                return true;
            }
            let is_served =
                registry::entries().iter().any(|entry| entry.model.mappings.iter().any(has_start));
            let is_ours = is_served || loader.settings().is_some();
            is_ours.then(|| read_ahead(&addresses)).is_some()
        });
    // SAFETY: it is llama.cpp's own call.
    if is_handled { 0 } else { unsafe { libc::posix_madvise(start, len, advice) } }
}

unsafe extern "C" fn unmap(start: *mut c_void, len: usize) -> c_int {
    guarded((), || {
        let addresses = start.addr()..start.addr() + len;
        lock(&LOADER).mappings.retain(|mapping| !addresses.contains(&mapping.addresses.start));
        registry::remove(&addresses);
    });
    // SAFETY: it is llama.cpp's own call.
    unsafe { libc::munmap(start, len) }
}
