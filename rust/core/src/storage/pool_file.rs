//! A saved pool: a header with a version and a checksum, then a [`Snapshot`] as JSON.

use std::io::{self, Read};

use crate::placement::{PlacementError, Pool, Snapshot};

const MAGIC: &[u8; 8] = b"MOEPOOL\n";
const VERSION: u32 = 1;
/// The magic; then little-endian, a u32 version, the body's CRC-32 and its u64 length.
const HEADER_LEN: usize = 24;

/// Why a saved pool cannot be read.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message explains its variant")]
pub enum PoolFileError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is empty")]
    Empty,
    #[error("it is not a saved pool")]
    Foreign,
    #[error("it has format version {0}, but this moeplace reads up to {VERSION}: upgrade moeplace")]
    Version(u32),
    #[error("it is cut short")]
    Cut,
    #[error("it is damaged: its contents do not match its checksum")]
    Checksum,
    #[error("it is damaged: {0}")]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Pool(#[from] PlacementError),
}

/// The bytes of a saved pool.
pub fn encode_pool(snapshot: &Snapshot) -> Result<Vec<u8>, PoolFileError> {
    let body = serde_json::to_vec(snapshot)?;
    let (checksum, len) = (crc32fast::hash(&body).to_le_bytes(), (body.len() as u64).to_le_bytes());
    Ok([&MAGIC[..], &VERSION.to_le_bytes(), &checksum, &len, &body].concat())
}

/// Reads a saved pool. Of any other file, only the first bytes are read.
pub fn decode_pool(mut source: impl Read) -> Result<Pool, PoolFileError> {
    let mut header = Vec::new();
    source.by_ref().take(HEADER_LEN as u64).read_to_end(&mut header)?;
    if header.is_empty() {
        return Err(PoolFileError::Empty);
    }
    if !header.starts_with(MAGIC) && !MAGIC.starts_with(&header) {
        return Err(PoolFileError::Foreign);
    }
    let version = u32::from_le_bytes(field(&header, 8)?);
    if version != VERSION {
        return Err(PoolFileError::Version(version));
    }
    let checksum = u32::from_le_bytes(field(&header, 12)?);
    let len = u64::from_le_bytes(field(&header, 16)?);

    // The buffer grows with what is really there, and one byte more shows trailing data.
    let mut body = Vec::new();
    source.take(len.saturating_add(1)).read_to_end(&mut body)?;
    if (body.len() as u64) < len {
        return Err(PoolFileError::Cut);
    }
    if body.len() as u64 > len || crc32fast::hash(&body) != checksum {
        return Err(PoolFileError::Checksum);
    }
    Ok(Pool::from_snapshot(serde_json::from_slice(&body)?)?)
}

fn field<const N: usize>(header: &[u8], at: usize) -> Result<[u8; N], PoolFileError> {
    header.get(at..).and_then(<[u8]>::first_chunk).copied().ok_or(PoolFileError::Cut)
}
