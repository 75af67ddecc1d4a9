//! Reads a model's `config.json`, whichever key names its family uses, and estimates sizes from it.
//!
//! Sizes are `f64`, which is exact far beyond any real model, can hold fractions of a byte, and
//! does not overflow on absurd input.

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
