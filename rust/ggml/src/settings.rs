//! The plug-in's settings, from the `MOEPLACE_LLAMA_*` variables that `moeplace.llama.plugin` sets.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use moeplace_core::config::WireEnum;
use moeplace_core::placement::PolicyKind;

#[derive(Clone)]
pub struct Settings {
    /// A cap on all of the model's weights in host memory.
    pub memory: Option<u64>,
    /// The host's free memory, from which the planner sizes the cache if there is no cap.
    pub free_bytes: Option<u64>,
    /// The size of llama.cpp's own cache on the GPU.
    pub gpu_cache_bytes: u64,
    pub policy: PolicyKind,
    pub looks_ahead: bool,
    pub state: Option<PathBuf>,
    /// Whether a state that does not fit the model is replaced, rather than refused.
    pub state_is_disposable: bool,
    pub stats: Option<PathBuf>,
    pub record: Option<PathBuf>,
    /// A file to remove, as a sign that the plug-in was loaded.
    pub marker: Option<PathBuf>,
    /// A file to describe the GPUs in.
    pub gpu_list: Option<PathBuf>,
    /// If llama-server's router started this process: its name for the model.
    pub router_name: Option<String>,
    /// When `moeplace run` began.
    pub started: Option<SystemTime>,
}

impl Settings {
    /// Reads the settings through `variables`, which looks a variable up by name.
    pub fn read(variables: impl Fn(&str) -> Option<OsString>) -> Result<Self, String> {
        let get = |name: &str| variables(&format!("MOEPLACE_LLAMA_{name}"));
        let text = |name| get(name).map(|value| value.to_string_lossy().into_owned());
        let number = |name| {
            let parse = |text: String| {
                text.parse()
                    .map_err(|_| format!("MOEPLACE_LLAMA_{name} is {text:?}, not a whole number"))
            };
            text(name).map(parse).transpose()
        };
        let policy = text("POLICY").map(|name| PolicyKind::parse(&name)).transpose();
        let router_name = router_name(&variables);
        // The models that a router may hold at once share the memory equally.
        let models: u64 = number("MODELS")?.filter(|_| router_name.is_some()).unwrap_or(1).max(1);
        Ok(Self {
            memory: number("MEMORY")?.map(|bytes| bytes / models),
            free_bytes: number("FREE_BYTES")?.map(|bytes| bytes / models),
            gpu_cache_bytes: number("GPU_CACHE_BYTES")?.unwrap_or(0),
            policy: policy.map_err(|error| error.to_string())?.unwrap_or_default(),
            looks_ahead: get("NO_LOOK_AHEAD").is_none(),
            state: get("STATE").map(PathBuf::from),
            state_is_disposable: get("DISPOSABLE_STATE").is_some(),
            stats: get("STATS").map(PathBuf::from),
            record: get("RECORD").map(PathBuf::from),
            marker: get("MARKER").map(PathBuf::from),
            gpu_list: get("GPU_LIST").map(PathBuf::from),
            router_name,
            started: number("STARTED")?.and_then(|seconds| {
                SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds))
            }),
        })
    }
}

/// A router's child has that variable, and its model's name as the alias.
fn router_name(variables: &impl Fn(&str) -> Option<OsString>) -> Option<String> {
    variables("LLAMA_SERVER_ROUTER_PORT")?;
    let alias = std::env::args_os().skip_while(|word| word != "--alias").nth(1);
    Some(alias.map_or_else(|| std::process::id().to_string(), |name| name.to_string_lossy().into()))
}
