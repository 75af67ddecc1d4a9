//! Any expert of a model, straight from its safetensors or GGUF files.
//!
//! Opening reads only headers. After that, bytes come as views of mapped files or as bulk reads
//! into slots; both open their shards through one LRU cache.

mod bulk;
mod cache;
mod catalog;
mod error;
mod experts;
mod format;
mod hints;
mod loads;
mod locate;
mod naming;
mod profile;
mod shard;
mod tensor;

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

pub use cache::CacheStats;
use cache::{Held, ShardCache};
use catalog::Catalog;
pub use error::CheckpointError;
use error::InFile;
use experts::Experts;
pub use experts::Part;
pub use loads::{ExpertId, Loads, RequestError};
pub use memmap2::Mmap;
pub use profile::ModelProfile;
pub use tensor::{Encoding, Tensor};

/// Bytes of a mapped file. The map outlives the cache and the checkpoint.
pub struct View<'a> {
    /// The name, on disk, of the tensor that this is or is a part of.
    pub name: &'a str,
    /// How the values are stored.
    pub encoding: Encoding,
    /// Of the encoding's dtype, in C order.
    pub shape: &'a [usize],
    /// The whole file.
    pub map: Arc<Mmap>,
    /// Where in `map` the items start. They need not be aligned.
    pub start: usize,
}

/// A model's files, indexed.
pub struct Checkpoint {
    profile: ModelProfile,
    /// Sorted by name.
    tensors: Vec<Tensor>,
    /// By MoE layer.
    layouts: Vec<Vec<Part>>,
    cache: ShardCache,
    staging: bulk::Staging,
}

impl Checkpoint {
    /// Indexes a folder, an index, or a safetensors or GGUF file with its fellow shards. `top_k`
    /// stands in for what the files do not say.
    pub fn open(
        path: &Path,
        max_cached_shards: NonZeroUsize,
        top_k: Option<usize>,
    ) -> Result<Self, CheckpointError> {
        let Catalog { shards, tensors, hints } = Catalog::read(&locate::Files::find(path)?)?;
        let Experts { count, layers, all_layers, mtp_layers } =
            Experts::find(&tensors, &hints).in_file(path)?;
        let top_k = hints.top_k.or(top_k).ok_or(NO_TOP_K).in_file(path)?;
        if !(1..=count).contains(&top_k) {
            return Err(CheckpointError::new(
                path,
                format!("top-k is {top_k}, but a layer has {count} experts"),
            ));
        }
        let (moe_layers, layouts): (Vec<_>, Vec<_>) = layers.into_iter().unzip();
        let profile = ModelProfile {
            moe_layers,
            num_experts: count,
            top_k,
            num_layers: hints.main_layers.unwrap_or(all_layers),
            mtp_layers,
            total_bytes: tensors
                .iter()
                .fold(0, |sum: u64, tensor| sum.saturating_add(tensor.bytes)),
            expert_bytes: layouts
                .iter()
                .map(|parts| parts.iter().map(|part| part.bytes).sum())
                .collect(),
            slot_bytes: layouts.iter().flatten().map(experts::slot_end).max().unwrap_or(0),
        };
        let cache = ShardCache::new(shards, max_cached_shards.get());
        Ok(Self { profile, tensors, layouts, cache, staging: bulk::Staging::default() })
    }

    /// The model's sizes.
    pub fn profile(&self) -> &ModelProfile {
        &self.profile
    }

    /// Every tensor, in order of name.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The files that hold them.
    pub fn shards(&self) -> impl Iterator<Item = &Path> {
        self.cache.shards.iter().map(|shard| shard.path.as_path())
    }

    /// What the shard cache has counted.
    pub fn cache_stats(&self) -> CacheStats {
        self.cache.stats()
    }

    /// The parts of an expert, and where they are in a slot. A layer's experts all have the same.
    pub fn layout(&self, id: ExpertId) -> &[Part] {
        &self.layouts[id.layer]
    }

    /// A view of the tensor called `name`, if there is one.
    pub fn tensor(&self, name: &str) -> Result<Option<View<'_>>, CheckpointError> {
        let Some(tensor) = catalog::find(&self.tensors, name) else { return Ok(None) };
        view(&self.hold_checked([tensor.shard])?, tensor, &tensor.shape, 0).map(Some)
    }

    /// For each of this checkpoint's `experts`, views of its parts.
    pub fn fetch(&self, experts: &[ExpertId]) -> Result<Vec<Vec<View<'_>>>, CheckpointError> {
        let held = self.hold_checked(self.shards_of(experts.iter().copied()))?;
        let views = |&id| {
            self.parts(id)
                .map(|(part, tensor, skip)| view(&held, tensor, &part.shape, skip))
                .collect()
        };
        experts.iter().map(views).collect()
    }

    /// Copies each of this checkpoint's `loads` to the slot at the same position in `slots`, and
    /// with `direct`, past the page cache if the system can. After an error, any of the slots may
    /// be partly written.
    ///
    /// # Panics
    /// If a slot is shorter than the profile's `slot_bytes`.
    pub fn read(
        &self,
        loads: &Loads,
        slots: Vec<&mut [u8]>,
        direct: bool,
    ) -> Result<(), CheckpointError> {
        let held = self.cache.hold(self.shards_of(loads.experts()))?;
        let mut transfers = Vec::new();
        for (id, mut rest) in loads.experts().zip(slots) {
            let mut end = 0;
            for (part, tensor, skip) in self.parts(id) {
                let out;
                (out, rest) =
                    rest[(part.offset - end) as usize..].split_at_mut(part.bytes as usize);
                end = part.offset + part.bytes;
                transfers.push(bulk::Transfer {
                    shard: held.get(tensor.shard),
                    offset: tensor.offset + skip,
                    out,
                });
            }
        }
        bulk::run(transfers, direct.then_some(&self.staging))?;
        // Checking afterwards also catches a change during the read.
        held.iter().try_for_each(shard::OpenShard::check_name)
    }

    /// An expert's parts, each with its tensor and the bytes of that which come before it.
    fn parts(&self, id: ExpertId) -> impl Iterator<Item = (&Part, &Tensor, u64)> {
        self.layout(id).iter().map(move |part| {
            let (tensor, skip) = part.locate(id.expert);
            (part, &self.tensors[tensor], skip)
        })
    }

    fn shards_of(&self, experts: impl Iterator<Item = ExpertId>) -> impl Iterator<Item = usize> {
        experts.flat_map(|id| self.parts(id)).map(|(_, tensor, _)| tensor.shard)
    }

    /// A view of a file that was cut would kill the process that reads it, so each call looks.
    fn hold_checked(
        &self,
        shards: impl IntoIterator<Item = usize>,
    ) -> Result<Held, CheckpointError> {
        let held = self.cache.hold(shards)?;
        held.iter().try_for_each(shard::OpenShard::check)?;
        Ok(held)
    }
}

const NO_TOP_K: &str = "nothing says how many experts a token uses: give top_k, or put a config.json with \
    num_experts_per_tok beside the weights";

fn view<'a>(
    held: &Held,
    tensor: &'a Tensor,
    shape: &'a [usize],
    skip: u64,
) -> Result<View<'a>, CheckpointError> {
    let (map, start) = (Arc::clone(held.get(tensor.shard).map()?), (tensor.offset + skip) as usize);
    Ok(View { name: &tensor.name, encoding: tensor.encoding, shape, map, start })
}
