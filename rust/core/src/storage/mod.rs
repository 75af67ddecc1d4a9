//! What is written to disk.

mod atomic;
mod pool_file;

pub use atomic::write_atomically;
pub use pool_file::{PoolFileError, decode_pool, encode_pool};
