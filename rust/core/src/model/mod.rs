//! Describes a model without any I/O: its sizes ([`ModelProfile`]), what its configuration says,
//! and how its values are encoded.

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
pub use profile::{KvLayer, ModelProfile, ProfileError, Storage, Widths};
pub(crate) use profile::{MAX_LAYERS, MIN_LOOKUP_BYTES};
pub(crate) use warning::listed;
pub use warning::{Warning, WarningCode};
