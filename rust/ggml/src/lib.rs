//! A ggml back end that serves llama.cpp's routed experts from an expert cache.
//!
//! It registers an accelerator (`device`) that claims the weights of `MUL_MAT_ID`. llama.cpp still
//! maps the whole file, but the experts' pages are never touched (`loading`).
//!
//! The accelerator computes nothing, so ggml's scheduler puts every node where it would without the
//! plug-in. The plug-in steps in where a back end would read an expert (`backends`): the CPU's
//! kernel is pointed at slots (`compute`), and a GPU's uploads come from them (`uploads`).
//!
//! The plug-in does not link against llama.cpp. `api` finds ggml's public functions in the running
//! program, and `probe` checks each private layout that `abi` declares before anything relies on
//! it.

#![cfg(target_os = "linux")]

mod abi;
mod api;
mod backends;
mod calls;
mod compute;
mod device;
mod downloads;
mod entry;
mod faults;
mod gpus;
mod graph;
mod imports;
mod journal;
mod loading;
mod model;
mod probe;
mod registry;
mod report;
mod settings;
mod signals;
mod steps;
mod uploads;
mod weights;
