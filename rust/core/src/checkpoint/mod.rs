//! Any expert of a model, straight from its safetensors or GGUF files.
//!
//! Opening reads only headers. After that, bytes come as views of mapped files or as bulk reads
//! into slots; both open their shards through one LRU cache.

mod bulk;
mod cache;
mod catalog;
mod config;
mod error;
mod experts;
mod format;
mod json;
mod loads;
mod locate;
mod naming;
mod profile;
mod shard;
mod source;
mod tensor;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use bulk::STAGING_BYTES;
pub use cache::CacheStats;
use cache::{Held, ShardCache};
use catalog::Catalog;
pub use error::CheckpointError;
use error::InFile;
pub use experts::Part;
pub use loads::{ExpertId, Loads, RequestError};
pub use locate::choose_files;
pub use memmap2::Mmap;
pub use profile::{KvLayer, ModelProfile, ProfileError, Storage};
pub use source::FileStart;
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
    /// As it was given, but absolute.
    path: PathBuf,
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
        let (catalog, shards) = Catalog::read(&locate::Files::find(path)?)?;
        let (profile, layouts) = ModelProfile::measure(&catalog, top_k).in_file(path)?;
        let tensors = catalog.tensors;
        let cache = ShardCache::new(shards, max_cached_shards.get());
        let path = std::path::absolute(path).in_file(path)?;
        Ok(Self { path, profile, tensors, layouts, cache, staging: bulk::Staging::default() })
    }

    /// Puts the parts with these `names` first in every slot, in this order. The size of a slot stays.
    pub fn with_part_order(mut self, names: &[String]) -> Result<Self, RequestError> {
        let is_known =
            |name: &&String| self.layouts.iter().flatten().any(|part| part.name == **name);
        if let Some(unknown) = names.iter().find(|name| !is_known(name)) {
            return Err(RequestError::Part(unknown.clone()));
        }
        for parts in &mut self.layouts {
            parts.sort_by_key(|part| {
                names.iter().position(|name| *name == part.name).unwrap_or(names.len())
            });
            *parts = experts::laid_out(std::mem::take(parts));
        }
        Ok(self)
    }

    /// What was opened.
    pub fn path(&self) -> &Path {
        &self.path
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

    /// A view of one of this checkpoint's tensors.
    pub fn view<'a>(&self, tensor: &'a Tensor) -> Result<View<'a>, CheckpointError> {
        view(&self.hold_checked([tensor.shard])?, tensor, &tensor.shape, 0)
    }

    /// The tensor called `name`, if there is one.
    pub fn find(&self, name: &str) -> Option<&Tensor> {
        catalog::find(&self.tensors, name)
    }

    /// Copies one of this checkpoint's tensors to `out`, which has its size, as [`Self::read`] does.
    pub fn read_tensor(
        &self,
        tensor: &Tensor,
        out: &mut [u8],
        direct: bool,
    ) -> Result<(), CheckpointError> {
        let held = self.cache.hold([tensor.shard])?;
        let transfer = bulk::Transfer { shard: held.get(tensor.shard), offset: tensor.offset, out };
        self.transfer(&held, vec![transfer], direct)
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
        self.transfer(&held, transfers, direct)
    }

    fn transfer(
        &self,
        held: &Held,
        transfers: Vec<bulk::Transfer<'_>>,
        direct: bool,
    ) -> Result<(), CheckpointError> {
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

fn view<'a>(
    held: &Held,
    tensor: &'a Tensor,
    shape: &'a [usize],
    skip: u64,
) -> Result<View<'a>, CheckpointError> {
    let (map, start) = (Arc::clone(held.get(tensor.shard).map()?), (tensor.offset + skip) as usize);
    Ok(View { name: &tensor.name, encoding: tensor.encoding, shape, map, start })
}
