//! Detects changed files, reopens them, and fingerprints a model.

use std::num::NonZeroUsize;

use super::error::InFile;
use super::{Checkpoint, CheckpointError, Part, Tensor};

/// How many tensors a fingerprint takes bytes from, and how many from each.
const SAMPLES: usize = 32;
const SAMPLE_BYTES: usize = 256;

impl Checkpoint {
    /// Fails if a file has been changed or replaced since it was opened.
    pub fn check_unchanged(&self) -> Result<(), CheckpointError> {
        self.cache.shards.iter().try_for_each(|shard| shard.check_name())
    }

    /// Opens the same path again. The files must hold the same tensors, but may have other values.
    pub fn reopen(&self) -> Result<Self, CheckpointError> {
        let shards = NonZeroUsize::new(self.cache.capacity).unwrap_or(NonZeroUsize::MIN);
        let fresh = Self::open(self.path(), shards, Some(self.profile().top_k))?;
        let kind = |tensor: &Tensor| (tensor.name.clone(), tensor.encoding, tensor.shape.clone());
        if fresh.profile() != self.profile()
            || !fresh.tensors().iter().map(kind).eq(self.tensors().iter().map(kind))
        {
            return Err(CheckpointError::new(
                self.path(),
                "it now holds another model: load it again",
            ));
        }
        fresh.with_part_order(&self.part_order).in_file(self.path())
    }

    /// A checksum of all tensors' names, types and shapes, and of a sample of their values. It does
    /// not depend on how they are divided among files. Training changes it; an edit to a few
    /// weights may not.
    pub fn fingerprint(&self) -> Result<u32, CheckpointError> {
        let mut sum = crc32fast::Hasher::new();
        for Tensor { name, encoding, shape, .. } in self.tensors() {
            sum.update(format!("{name} {} {shape:?}", encoding.name).as_bytes());
        }
        let spread = |count: usize| (0..count).step_by(count.div_ceil(SAMPLES).max(1));
        let tensors = spread(self.tensors().len()).map(|at| &self.tensors()[at]);
        let experts = spread(self.layouts.len()).filter_map(|layer| {
            let first: Option<&Part> = self.layouts[layer].iter().min_by_key(|part| &part.name);
            first.map(|part| &self.tensors()[part.locate(layer % self.profile().num_experts).0])
        });
        for tensor in tensors.chain(experts) {
            let mut room = [0; SAMPLE_BYTES];
            let sample = &mut room[..SAMPLE_BYTES.min(tensor.bytes as usize)];
            let middle = tensor.offset + (tensor.bytes - sample.len() as u64) / 2;
            // Use a direct read, because a buffered one would trigger a large readahead.
            self.source(tensor.shard, true).read(middle, sample)?;
            sum.update(sample);
        }
        Ok(sum.finalize())
    }
}
