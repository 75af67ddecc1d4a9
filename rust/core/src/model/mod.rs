//! What a model is: its sizes, what its configuration says, and how its values are stored. No I/O.

mod config;
mod encoding;
mod fault;
mod profile;

pub(crate) use config::{Hints, estimate};
pub use encoding::Encoding;
pub(crate) use encoding::PART_ALIGNMENT;
pub(crate) use fault::{Fault, fail};
pub(crate) use profile::MOST_LAYERS;
pub use profile::{KvLayer, ModelProfile, ProfileError, Storage};
