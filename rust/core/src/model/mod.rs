//! What a model is: its sizes, what its configuration says, and how its values are stored. No I/O.

mod config;
mod encoding;
mod fault;
mod profile;
mod warning;

pub(crate) use config::{
    Hints, QUANTIZATION_FILES, add_quantization_file, estimate, is_in_transformers,
};
pub(crate) use encoding::PART_ALIGNMENT;
pub use encoding::{Encoding, Quantization};
pub(crate) use fault::{Dense, Fault, dense, fail};
pub use profile::{KvLayer, ModelProfile, ProfileError, Storage};
pub(crate) use profile::{MIN_LOOKUP_BYTES, MOST_LAYERS};
pub(crate) use warning::listed;
pub use warning::{Doubt, Warning};
