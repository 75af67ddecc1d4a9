//! The plug-in's settings, from the `MOEPLACE_LLAMA_*` variables that `moeplace.llama.plugin` sets.

use std::ffi::OsString;
use std::path::PathBuf;

use moeplace_core::config::WireEnum;
use moeplace_core::placement::PolicyKind;

#[derive(Clone)]
pub struct Settings {
    /// A cap on all of the model's weights in host memory.
    pub memory: Option<u64>,
    /// The host's free memory, from which the planner sizes the cache if there is no cap.
    pub free_bytes: Option<u64>,
    pub policy: PolicyKind,
    pub looks_ahead: bool,
    pub state: Option<PathBuf>,
    pub stats: Option<PathBuf>,
    pub record: Option<PathBuf>,
    /// A file to remove, as a sign that the plug-in was loaded.
    pub marker: Option<PathBuf>,
}

impl Settings {
    /// Reads the settings through `variables`, which looks a variable up by name.
    pub fn read(variables: impl Fn(&str) -> Option<OsString>) -> Result<Self, String> {
        let get = |name: &str| variables(&format!("MOEPLACE_LLAMA_{name}"));
        let text = |name| get(name).map(|value| value.to_string_lossy().into_owned());
        let number = |name| {
            let parse = |text: String| {
                text.parse().map_err(|_| {
                    format!("MOEPLACE_LLAMA_{name} is {text:?}, not a number of bytes")
                })
            };
            text(name).map(parse).transpose()
        };
        let policy = text("POLICY").map(|name| PolicyKind::parse(&name)).transpose();
        Ok(Self {
            memory: number("MEMORY")?,
            free_bytes: number("FREE_BYTES")?,
            policy: policy.map_err(|error| error.to_string())?.unwrap_or_default(),
            looks_ahead: get("NO_LOOK_AHEAD").is_none(),
            state: get("STATE").map(PathBuf::from),
            stats: get("STATS").map(PathBuf::from),
            record: get("RECORD").map(PathBuf::from),
            marker: get("MARKER").map(PathBuf::from),
        })
    }
}
