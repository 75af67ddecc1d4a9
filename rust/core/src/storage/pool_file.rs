//! A saved pool: a [`Snapshot`] in a container.

use std::io::Read;

use super::container::{Container, FileError};
use crate::placement::{Pool, Snapshot};

const POOL_FILE: Container = Container { name: "saved pool", magic: b"MOEPOOL\n", version: 1 };

/// The bytes of a saved pool.
pub fn encode_pool(snapshot: &Snapshot) -> Result<Vec<u8>, FileError> {
    POOL_FILE.encode(snapshot)
}

/// Reads a saved pool. Of any other file, only the first bytes are read.
pub fn decode_pool(source: impl Read) -> Result<Pool, FileError> {
    Ok(Pool::from_snapshot(POOL_FILE.decode(source)?)?)
}
