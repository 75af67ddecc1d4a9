//! What a model's `config.json` says, whatever its family calls each thing.
//!
//! Sizes are `f64`: it is exact far beyond any real model, takes fractions of a byte, and does not
//! overflow on nonsense.

mod dialects;
mod estimate;
mod families;
mod hints;
mod mixer;
mod modules;
mod quantization;
mod section;
mod towers;
mod unknown_keys;
mod weights;

pub(crate) use dialects::{QUANTIZATION_FILES, add_quantization_file};
pub(crate) use estimate::estimate;
pub(crate) use families::is_in_transformers;
pub(crate) use hints::Hints;
