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

#[cfg(test)]
mod tests {
    use super::*;

    const KIND: Container = Container { name: "test file", magic: b"MOETEST\n", version: 3 };

    fn decode(bytes: &[u8]) -> Result<Vec<u32>, FileError> {
        KIND.decode(bytes)
    }

    #[test]
    fn the_header_is_as_documented() {
        let bytes = KIND.encode(&123_456_789).unwrap();
        // 0xCBF43926 is CRC-32's published check value, for the text "123456789".
        assert_eq!(bytes, b"MOETEST\n\x03\0\0\0\x26\x39\xF4\xCB\x09\0\0\0\0\0\0\x00123456789");
        assert_eq!(KIND.decode::<u32>(&bytes[..]).unwrap(), 123_456_789);
    }

    #[test]
    fn every_cut_and_every_flipped_bit_is_refused_with_its_cause() {
        let whole = KIND.encode(&[1, 2, 3]).unwrap();
        assert!(matches!(decode(&[]), Err(FileError::Empty)));
        assert!(matches!(decode(&[&whole[..], b" "].concat()), Err(FileError::Checksum)));
        for len in 1..whole.len() {
            assert!(matches!(decode(&whole[..len]), Err(FileError::Cut)), "cut at {len}");
        }
        for bit in 0..8 * whole.len() {
            let mut bytes = whole.clone();
            bytes[bit / 8] ^= 1 << (bit % 8);
            match (bit / 8, decode(&bytes).unwrap_err()) {
                (0..8, FileError::Foreign("test file"))
                | (8..12, FileError::Version { known: 3, .. })
                | (16..HEADER_LEN, FileError::Cut)
                | (12.., FileError::Checksum) => {}
                (byte, error) => panic!("byte {byte}: {error}"),
            }
        }
    }

    #[test]
    fn a_sound_body_of_another_shape_is_damaged() {
        assert!(matches!(decode(&KIND.encode(&"text").unwrap()), Err(FileError::Json(_))));
    }

    #[test]
    fn of_a_foreign_file_only_the_header_is_read() {
        let mut source = io::repeat(7).take(1000);
        assert!(matches!(KIND.decode::<u32>(&mut source), Err(FileError::Foreign(_))));
        assert_eq!(source.limit(), 1000 - HEADER_LEN as u64);
    }
}
