//! A ggml back end that serves llama.cpp's routed experts from an expert cache.
//!
//! It registers an accelerator (`device`) that claims the weights of `MUL_MAT_ID`. llama.cpp still
//! maps the whole file, but the experts' pages are never touched (`loading`). For each such node,
//! the routed experts are read into slots, and ggml's own CPU kernel runs on those (`compute`).
//!
//! The plug-in does not link against llama.cpp. `api` finds ggml's public functions in the running
//! program, and `probe` checks each private layout that `abi` declares before anything relies on
//! it.

#![cfg(target_os = "linux")]

mod abi;
mod api;
mod compute;
mod device;
mod entry;
mod faults;
mod graph;
mod imports;
mod loading;
mod model;
mod probe;
mod registry;
mod report;
mod settings;
mod signals;
mod steps;
