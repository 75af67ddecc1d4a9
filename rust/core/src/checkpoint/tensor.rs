//! A tensor's type, shape and location in the checkpoint's files.

use crate::model::{Encoding, Fault, fail};

/// More than any real tensor has, and fewer than numpy allows.
pub(super) const MAX_DIMENSIONS: usize = 16;

/// A tensor, or one expert's part of one.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// Its name on disk.
    pub name: String,
    /// How its values are stored.
    pub encoding: Encoding,
    /// The shape of a view of it, in C order. For packed (block-quantised) values, the last
    /// dimension is in bytes.
    pub shape: Vec<usize>,
    /// Which file of the checkpoint it is in.
    pub(crate) shard: usize,
    /// Its byte offset in that file.
    pub(crate) offset: u64,
    /// Its size in bytes.
    pub bytes: u64,
}

impl Tensor {
    /// Which of its checkpoint's shards it is in, and where in that it starts.
    pub fn position(&self) -> (usize, u64) {
        (self.shard, self.offset)
    }

    /// Validates a tensor at `offset` in shard 0. Its `dimensions` count values, in C order.
    pub(super) fn new(
        name: String,
        encoding: Encoding,
        dimensions: &[u64],
        offset: u64,
    ) -> Result<Self, Fault> {
        let Encoding { block_values, block_bytes, .. } = encoding;
        // Zeros count as one, so that an empty tensor's other dimensions are bounded too.
        let product =
            dimensions.iter().try_fold(block_bytes, |all, &len| all.checked_mul(len.max(1)));
        if dimensions.len() > MAX_DIMENSIONS
            || product.is_none_or(|all| isize::try_from(all).is_err())
        {
            fail!(
                "tensor {name:?} claims an absurd shape: {:?}",
                &dimensions[..dimensions.len().min(20)]
            );
        }
        let values: u64 = dimensions.iter().product();
        let row = dimensions.last().copied().unwrap_or(1);
        if !values.is_multiple_of(block_values) {
            fail!(
                "tensor {name:?} of shape {dimensions:?} is not made of whole {} blocks",
                encoding.name
            );
        }
        let bytes = values / block_values * block_bytes;
        let mut shape: Vec<_> = dimensions.iter().map(|&len| len as usize).collect();
        match shape.last_mut() {
            _ if block_values == 1 => {}
            Some(last) if row.is_multiple_of(block_values) => {
                *last = (row / block_values * block_bytes) as usize;
            }
            _ => shape = vec![bytes as usize],
        }
        Ok(Self { name, encoding, shape, shard: 0, offset, bytes })
    }
}
