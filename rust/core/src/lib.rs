//! Decides which experts of a Mixture-of-Experts model sit in fast memory.
//!
//! This crate knows nothing of Python. [`checkpoint`], [`replay`] and [`storage`] build on [`placement`], which
//! does no I/O. Nor does the [`planner`], which takes a checkpoint's profile.

#![deny(unsafe_code)]

pub mod checkpoint;
pub mod config;
pub mod placement;
pub mod planner;
pub mod replay;
pub mod storage;
