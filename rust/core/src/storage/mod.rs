//! What is written to disk.

mod atomic;
mod container;
mod pool_file;

pub use atomic::write_atomically;
pub(crate) use container::Container;
pub use container::FileError;
pub use pool_file::{decode_pool, encode_pool};
