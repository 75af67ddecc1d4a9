//! Parses the header of a safetensors file: a u64 length, then that many bytes of JSON.
//!
//! The `safetensors` crate is not used, because it needs the whole file as a slice, and silently
//! keeps the last of duplicate names.

use std::borrow::Cow;
use std::fmt;
use std::io::Read;

use serde::de::{Error, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::Header;
use crate::checkpoint::tensor::Tensor;
use crate::model::{Encoding, Fault, fail};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

const ENCODINGS: &[Encoding] = &[
    Encoding::plain("BF16", "bfloat16", 2),
    Encoding::plain("F16", "float16", 2),
    Encoding::plain("F32", "float32", 4),
    Encoding::plain("F64", "float64", 8),
    Encoding::plain("C64", "complex64", 8),
    Encoding::plain("F8_E4M3", "float8_e4m3fn", 1),
    Encoding::plain("F8_E4M3FNUZ", "float8_e4m3fnuz", 1),
    Encoding::plain("F8_E5M2", "float8_e5m2", 1),
    Encoding::plain("F8_E5M2FNUZ", "float8_e5m2fnuz", 1),
    Encoding::plain("F8_E8M0", "float8_e8m0fnu", 1),
    Encoding::plain("BOOL", "bool", 1),
    Encoding::plain("I8", "int8", 1),
    Encoding::plain("I16", "int16", 2),
    Encoding::plain("I32", "int32", 4),
    Encoding::plain("I64", "int64", 8),
    Encoding::plain("U8", "uint8", 1),
    Encoding::plain("U16", "uint16", 2),
    Encoding::plain("U32", "uint32", 4),
    Encoding::plain("U64", "uint64", 8),
    Encoding::packed("F4", 2, 1),
    Encoding::packed("F6_E2M3", 4, 3),
    Encoding::packed("F6_E3M2", 4, 3),
];

pub(super) fn read(file: &mut impl Read, len: u64) -> Result<Header, Fault> {
    let mut claimed = [0; 8];
    file.read_exact(&mut claimed)?;
    let claimed = u64::from_le_bytes(claimed);
    if claimed > MAX_HEADER_BYTES {
        fail!("its header claims {claimed} bytes, more than the format allows");
    }
    if 8 + claimed > len {
        fail!("it is cut short: its header claims {claimed} bytes, but the file has {len}");
    }
    let mut json = Vec::new();
    file.take(claimed).read_to_end(&mut json)?;
    let mut parser = serde_json::Deserializer::from_slice(&json);
    let tensors = parser
        .deserialize_map(Entries { data_start: 8 + claimed })
        .and_then(|tensors| parser.end().map(|()| tensors))
        .map_err(|error| format!("its header is damaged: {error}"))?;
    Ok(Header { tensors, ..Header::default() })
}

#[derive(Deserialize)]
struct Entry<'a> {
    #[serde(borrow)]
    dtype: Cow<'a, str>,
    shape: Vec<u64>,
    data_offsets: [u64; 2],
}

impl Entry<'_> {
    fn into_tensor(self, name: String, data_start: u64) -> Result<Tensor, Fault> {
        let Some(&encoding) = ENCODINGS.iter().find(|known| known.name == self.dtype) else {
            fail!("tensor {name:?} has the unknown dtype {:?}", self.dtype);
        };
        let [start, end] = self.data_offsets;
        let tensor = Tensor::new(name, encoding, &self.shape, data_start.saturating_add(start))?;
        if end.checked_sub(start) != Some(tensor.bytes) {
            fail!(
                "tensor {:?} needs {} bytes, but its offsets are {start} and {end}",
                tensor.name,
                tensor.bytes
            );
        }
        Ok(tensor)
    }
}

/// Visits the header's entries in order, duplicates included.
struct Entries {
    data_start: u64,
}

impl<'de> Visitor<'de> for Entries {
    type Value = Vec<Tensor>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Vec<Tensor>, M::Error> {
        let mut tensors = Vec::new();
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                map.next_value::<IgnoredAny>()?;
                continue;
            }
            let entry = map.next_value::<Entry<'_>>();
            let entry =
                entry.map_err(|error| Error::custom(format!("tensor {name:?}: {error}")))?;
            tensors.push(entry.into_tensor(name, self.data_start).map_err(Error::custom)?);
        }
        Ok(tensors)
    }
}
