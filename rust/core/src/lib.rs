//! Decides which experts of a Mixture-of-Experts model sit in fast memory.
//!
//! This crate knows nothing of Python. [`replay`] builds on [`placement`], which does no I/O.

pub mod config;
pub mod placement;
pub mod replay;
