//! What a model's `config.json` says, whatever its family calls each thing.
//!
//! Sizes are `f64`: it is exact far beyond any real model, takes fractions of a byte, and does not
//! overflow on nonsense.

mod estimate;
mod hints;
mod mixer;
mod quantization;
mod section;

pub(crate) use estimate::estimate;
pub(crate) use hints::Hints;
