//! The frame around a saved pool or cache: a header with a version and a checksum, then JSON.

use std::io::{self, Read};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::placement::PlacementError;

/// The magic; then little-endian, a u32 version, the body's CRC-32 and its u64 length.
const HEADER_LEN: usize = 24;

/// Why a saved file cannot be read.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message explains its variant")]
pub enum FileError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is empty")]
    Empty,
    #[error("it is not a {0}")]
    Foreign(&'static str),
    #[error(
        "it has format version {found}, but this moeplace reads up to {known}: upgrade moeplace"
    )]
    Version { found: u32, known: u32 },
    #[error("it is cut short")]
    Cut,
    #[error("it is damaged: its contents do not match its checksum")]
    Checksum,
    #[error("it is damaged: {0}")]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Pool(#[from] PlacementError),
}

/// One kind of file.
pub(crate) struct Container {
    /// For messages.
    pub name: &'static str,
    pub magic: &'static [u8; 8],
    pub version: u32,
}

impl Container {
    pub fn encode(&self, value: &impl Serialize) -> Result<Vec<u8>, FileError> {
        let body = serde_json::to_vec(value)?;
        let (checksum, len) = (crc32fast::hash(&body), body.len() as u64);
        let numbers =
            [&self.version.to_le_bytes()[..], &checksum.to_le_bytes(), &len.to_le_bytes()];
        Ok([self.magic, &numbers.concat()[..], &body].concat())
    }

    /// Of any other kind of file, only the first bytes are read.
    pub fn decode<T: DeserializeOwned>(&self, mut source: impl Read) -> Result<T, FileError> {
        let mut header = Vec::new();
        source.by_ref().take(HEADER_LEN as u64).read_to_end(&mut header)?;
        if header.is_empty() {
            return Err(FileError::Empty);
        }
        if !header.starts_with(self.magic) && !self.magic.starts_with(&header) {
            return Err(FileError::Foreign(self.name));
        }
        let version = u32::from_le_bytes(field(&header, 8)?);
        if version != self.version {
            return Err(FileError::Version { found: version, known: self.version });
        }
        let checksum = u32::from_le_bytes(field(&header, 12)?);
        let len = u64::from_le_bytes(field(&header, 16)?);

        // The buffer grows with what is really there, and one byte more shows trailing data.
        let mut body = Vec::new();
        source.take(len.saturating_add(1)).read_to_end(&mut body)?;
        if (body.len() as u64) < len {
            return Err(FileError::Cut);
        }
        if body.len() as u64 > len || crc32fast::hash(&body) != checksum {
            return Err(FileError::Checksum);
        }
        Ok(serde_json::from_slice(&body)?)
    }
}

fn field<const N: usize>(header: &[u8], at: usize) -> Result<[u8; N], FileError> {
    header.get(at..).and_then(<[u8]>::first_chunk).copied().ok_or(FileError::Cut)
}
