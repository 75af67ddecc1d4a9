//! Keeping a checkpoint to one version of its files, reopening them, and fingerprinting a model.
//!
//! What a checkpoint reads is safe by itself. An engine that reads the other weights from the same
//! files has three calls to make: see [`Checkpoint::watch`].

use std::collections::HashSet;
use std::num::NonZeroUsize;

use super::error::InFile;
use super::verification::{CHUNK_BYTES, samples};
use super::{Checkpoint, CheckpointError, Part, Tensor};

/// How many tensors a fingerprint takes bytes from, and how many from each.
const SAMPLES: usize = 32;
const SAMPLE_BYTES: usize = 256;
/// How many samples stand for a file, and for a tensor that is too large to read.
const FILE_SAMPLES: u64 = 5;
const TENSOR_SAMPLES: u64 = 64;

impl Checkpoint {
    /// Keeps every file open for as long as this lives, so that it can be read after it is renamed,
    /// replaced or deleted. It also samples each, to notice other weights in a file that has not
    /// been read from yet. An [`ExpertCache`](crate::cache::ExpertCache) calls this itself.
    ///
    /// Once half of the process's descriptors are in use, further files are opened when needed.
    pub fn keep_open(&self) -> Result<(), CheckpointError> {
        let files = &self.cache.files;
        files.shards.iter().for_each(|shard| shard.keep_open());
        files.shards.iter().try_for_each(|shard| {
            let open = shard.open()?;
            samples(0, shard.first.len, FILE_SAMPLES)
                .try_for_each(|sample| files.watch(&open, sample, true, &mut Vec::new()))
        })
    }

    /// Takes the checksums of `tensors` that an engine reads itself, so that experts of another
    /// version are never served beside them. They are read through the page cache, with read-ahead
    /// off, so call this when they have just been loaded or are about to be.
    ///
    /// An engine that maps the files must:
    /// 1. give this every tensor that it uses and the cache does not serve, on a GPU too, except
    ///    for the [lookup tables](Self::lookup_tables);
    /// 2. give those to [`Self::watch_samples`];
    /// 3. call [`Self::check`] before each step, and again before it uses the step's results.
    ///
    /// An engine that copies them calls this first, and [`Self::check_paths`] once it has them.
    pub fn watch<'a>(
        &self,
        tensors: impl IntoIterator<Item = &'a Tensor>,
    ) -> Result<(), CheckpointError> {
        self.watch_ranges(tensors, false, |&Tensor { offset, bytes, .. }| {
            let chunk = move |done| (offset + done, CHUNK_BYTES.min((bytes - done) as usize));
            (0..bytes).step_by(CHUNK_BYTES).map(chunk)
        })
    }

    /// Like [`Self::watch`], for `tensors` that are too large to read. It takes a few samples of
    /// each, past the page cache. A change that misses them all is not noticed.
    pub fn watch_samples<'a>(
        &self,
        tensors: impl IntoIterator<Item = &'a Tensor>,
    ) -> Result<(), CheckpointError> {
        self.watch_ranges(tensors, true, |table| samples(table.offset, table.bytes, TENSOR_SAMPLES))
    }

    fn watch_ranges<'a, Ranges: Iterator<Item = (u64, usize)>>(
        &self,
        tensors: impl IntoIterator<Item = &'a Tensor>,
        direct: bool,
        ranges: impl Fn(&Tensor) -> Ranges,
    ) -> Result<(), CheckpointError> {
        self.keep_open()?;
        let (files, mut room) = (&self.cache.files, Vec::new());
        let mut tensors: Vec<_> = tensors.into_iter().collect();
        tensors.sort_unstable_by_key(|tensor| tensor.position());
        tensors.chunk_by(|a, b| a.shard == b.shard).try_for_each(|tensors| {
            let open = files.shards[tensors[0].shard].open()?;
            let mut all = tensors.iter().flat_map(|tensor| ranges(tensor));
            open.without_read_ahead(|| {
                all.try_for_each(|range| files.watch(&open, range, direct, &mut room))
            })
        })
    }

    /// The tensors that are no part of a routed expert.
    pub fn other_tensors(&self) -> impl Iterator<Item = &Tensor> {
        let experts = 0..self.profile().num_experts;
        let holders = |part| experts.clone().map(move |expert| Part::locate(part, expert).0);
        let routed: HashSet<_> = self.layouts.iter().flatten().flat_map(holders).collect();
        let all = self.tensors().iter().enumerate();
        all.filter(move |(at, _)| !routed.contains(at)).map(|(_, tensor)| tensor)
    }

    /// Fails unless the open files still hold all that was read or [watched](Self::watch). The
    /// error then [is a change](CheckpointError::is_changed); any other may pass.
    ///
    /// It takes one `fstat` for each file. If a file was touched, it reads all of that again, once.
    /// While a file is being copied over, it waits.
    pub fn check(&self) -> Result<(), CheckpointError> {
        let files = &self.cache.files;
        for (number, shard) in files.shards.iter().enumerate() {
            let Ok(open) = shard.open() else { continue };
            files.check(&open).inspect_err(|_| {
                // A network file system drops the descriptors of a file that was replaced.
                if open.stamp().is_err() {
                    self.cache.close(number);
                }
            })?;
        }
        Ok(())
    }

    /// Like [`Self::check`], but also for the files that the shards' paths lead to now. It shows
    /// that an engine which opened those paths after this checkpoint did got the same bytes.
    pub fn check_paths(&self) -> Result<(), CheckpointError> {
        self.check().and_then(|()| self.cache.files.check_paths())
    }

    /// Opens the same path again. The files must hold the same tensors, but may have other values.
    pub fn reopen(&self) -> Result<Self, CheckpointError> {
        let shards = NonZeroUsize::new(self.cache.capacity).unwrap_or(NonZeroUsize::MIN);
        let fresh = Self::open(self.path(), shards, Some(self.profile().top_k));
        let has_changed = || self.check().is_err_and(|error| error.is_changed());
        let fresh = fresh.map_err(|error| if has_changed() { error.changed() } else { error })?;
        let kind = |tensor: &Tensor| (tensor.name.clone(), tensor.encoding, tensor.shape.clone());
        if fresh.profile() != self.profile()
            || !fresh.tensors().iter().map(kind).eq(self.tensors().iter().map(kind))
        {
            let cause = "it now holds another model: load it again";
            return Err(CheckpointError::new(self.path(), cause).changed());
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
