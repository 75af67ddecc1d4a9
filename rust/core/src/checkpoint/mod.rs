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
mod per_process;
mod profile;
mod shard;
mod source;
mod tensor;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use bulk::STAGING_BYTES;
pub use cache::CacheStats;
use cache::ShardCache;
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

    /// For each expert, layer by layer: how far into a page its slot must start, for a direct read of
    /// its largest part to need no staging. It is 0 where that would misalign the values.
    pub fn direct_leads(&self) -> impl Iterator<Item = i32> {
        let (layers, experts) = (self.layouts.len(), self.profile.num_experts);
        (0..layers * experts).map(move |key| {
            let parts = self.parts(ExpertId { layer: key / experts, expert: key % experts });
            let largest = parts.max_by_key(|(part, ..)| part.bytes);
            let lead = largest.map(|(part, tensor, skip)| {
                (tensor.offset + skip).wrapping_sub(part.offset) % bulk::BLOCK as u64
            });
            lead.filter(|lead| lead.is_multiple_of(8)).unwrap_or(0) as i32
        })
    }

    /// A view of one of this checkpoint's tensors.
    pub fn view<'a>(&self, tensor: &'a Tensor) -> Result<View<'a>, CheckpointError> {
        Ok(self.maps([tensor.shard])?.view(tensor, &tensor.shape, 0))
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
        self.transfer(vec![Piece { shard: tensor.shard, offset: tensor.offset, out }], direct)
    }

    /// For each of this checkpoint's `experts`, views of its parts.
    pub fn fetch(&self, experts: &[ExpertId]) -> Result<Vec<Vec<View<'_>>>, CheckpointError> {
        let parts = experts.iter().flat_map(|&id| self.parts(id));
        let maps = self.maps(parts.map(|(_, tensor, _)| tensor.shard))?;
        let views = |&id| {
            self.parts(id)
                .map(|(part, tensor, skip)| maps.view(tensor, &part.shape, skip))
                .collect()
        };
        Ok(experts.iter().map(views).collect())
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
        let mut pieces = Vec::new();
        for (id, mut rest) in loads.experts().zip(slots) {
            let mut end = 0;
            for (part, tensor, skip) in self.parts(id) {
                let out;
                (out, rest) =
                    rest[(part.offset - end) as usize..].split_at_mut(part.bytes as usize);
                end = part.offset + part.bytes;
                pieces.push(Piece { shard: tensor.shard, offset: tensor.offset + skip, out });
            }
        }
        self.transfer(pieces, direct)
    }

    fn transfer(&self, mut pieces: Vec<Piece<'_>>, direct: bool) -> Result<(), CheckpointError> {
        let shards: Vec<_> = pieces.iter().map(|piece| piece.shard).collect();
        self.cache.lend(shards, |held| {
            let mut transfers = Vec::new();
            for piece in std::mem::take(&mut pieces) {
                match held.iter().find(|&&(shard, _)| shard == piece.shard) {
                    Some((_, shard)) => {
                        transfers.push(bulk::Transfer {
                            shard,
                            offset: piece.offset,
                            out: piece.out,
                        });
                    }
                    None => pieces.push(piece),
                }
            }
            bulk::run(transfers, direct.then_some(&self.staging))?;
            // Checking afterwards also catches a change during the read.
            held.iter().try_for_each(|(_, shard)| shard.check_name())
        })
    }

    /// An expert's parts, each with its tensor and the bytes of that which come before it.
    fn parts(&self, id: ExpertId) -> impl Iterator<Item = (&Part, &Tensor, u64)> {
        self.layout(id).iter().map(move |part| {
            let (tensor, skip) = part.locate(id.expert);
            (part, &self.tensors[tensor], skip)
        })
    }

    /// A view of a file that was cut would kill the process that reads it, so each call looks.
    fn maps(&self, shards: impl IntoIterator<Item = usize>) -> Result<Maps, CheckpointError> {
        let mut maps = Vec::new();
        self.cache.lend(shards, |held| {
            for (number, shard) in held {
                shard.check()?;
                maps.push((*number, Arc::clone(shard.map()?)));
            }
            Ok(())
        })?;
        maps.sort_unstable_by_key(|&(number, _)| number);
        Ok(Maps(maps))
    }
}

/// A range of a shard that need not be open yet, and where it goes.
struct Piece<'a> {
    shard: usize,
    offset: u64,
    out: &'a mut [u8],
}

/// Mapped shards, in order of number.
struct Maps(Vec<(usize, Arc<Mmap>)>);

impl Maps {
    /// Of a `tensor` in one of these shards, after its first `skip` bytes.
    fn view<'a>(&self, tensor: &'a Tensor, shape: &'a [usize], skip: u64) -> View<'a> {
        let (_, map) = &self.0[self.0.partition_point(|&(number, _)| number < tensor.shard)];
        let (map, start) = (Arc::clone(map), (tensor.offset + skip) as usize);
        View { name: &tensor.name, encoding: tensor.encoding, shape, map, start }
    }
}
