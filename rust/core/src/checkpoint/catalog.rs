//! Merges the headers of a checkpoint's shards into one list of tensors, and validates it.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use super::error::{CheckpointError, InFile};
use super::format::Header;
use super::locate::{Files, Index};
use super::naming::{self, Numbered};
use super::shard::Shard;
use super::tensor::Tensor;
use crate::model::{Fault, Hints, Warning, WarningCode, fail, listed};

pub(super) struct Catalog {
    /// Sorted by name. Names are unique.
    pub tensors: Vec<Tensor>,
    pub hints: Hints,
    pub is_gguf: bool,
}

impl Catalog {
    /// Reads every header, and checks that they agree with each other.
    pub fn read(files: &Files) -> Result<(Self, Vec<Arc<Shard>>), CheckpointError> {
        let index =
            |path: &&Path| Shard::index(path).map(|(shard, header)| (Arc::new(shard), header));
        let mut paths: Vec<&Path> = files.shards.iter().map(AsRef::as_ref).collect();
        let mut read = paths.iter().map(index).collect::<Result<Vec<_>, _>>()?;
        // Files whose names differ only in a number, but which hold the same tensors, are versions
        // of a model rather than its shards. Keep only the requested one.
        if let Some(given) = files.requested_shard {
            let own: HashSet<_> = read[given].1.tensors.iter().map(|tensor| &tensor.name).collect();
            let all = read.iter().flat_map(|(_, header)| &header.tensors);
            if all.filter(|tensor| own.contains(&tensor.name)).count() > own.len() {
                (paths, read) = (vec![paths[given]], vec![read.swap_remove(given)]);
            }
        }
        // The order of the files matters only if one replaces another's tensors.
        if files.later_wins && !drop_replaced(read.iter_mut().map(|(_, header)| header)) {
            paths.sort_unstable();
            read.sort_unstable_by(|a, b| a.0.path.cmp(&b.0.path));
        }
        let (shards, headers) = read.into_iter().unzip();
        let mut catalog = Self::merge(&paths, headers, || files.config_hints())?;
        if let Some(index) = &files.index {
            catalog.compare_with(index, &paths).in_file(&index.path)?;
        }
        Ok((catalog, shards))
    }

    /// Warns if the `index` does not describe the tensors of the files at `paths`. As in the
    /// engines, the files' own headers count. Fails if a layer would be taken for a dense one.
    pub fn compare_with(&mut self, index: &Index, paths: &[&Path]) -> Result<(), Fault> {
        let mut places = HashMap::new();
        let is_elsewhere = |Tensor { name, shard, .. }: &&Tensor| {
            index.weight_map.get(name).is_none_or(|file| {
                places.entry(file).or_insert_with(|| index.folder.join(file)) != paths[*shard]
            })
        };
        if let Some(cause) = &index.fault {
            let detail = format!("the index cannot be used, and is ignored: {cause}");
            self.hints.warnings.push(Warning { code: WarningCode::StaleIndex, detail });
        } else if let Some(Tensor { name, shard, .. }) = self.tensors.iter().find(is_elsewhere) {
            let file = Path::new(paths[*shard].file_name().unwrap_or_default()).display();
            let detail = format!(
                "the index is out of date, and is ignored: it does not put {name:?} in {file}"
            );
            self.hints.warnings.push(Warning { code: WarningCode::StaleIndex, detail });
        } else if index.weight_map.len() > self.tensors.len() {
            let absent = index.weight_map.keys().filter(|name| find(&self.tensors, name).is_none());
            let absent: BTreeSet<_> = absent.collect();
            let is_expert =
                |name: &&String| naming::is_expert_weight(name) && !naming::is_optional(name);
            let held = || self.tensors.iter().map(|tensor| &tensor.name);
            let mut emptied = layers(absent.iter().copied().filter(is_expert));
            emptied = &(&emptied & &layers(held())) - &layers(held().filter(is_expert));
            let is_main = |&&(_, n): &&_| self.hints.main_layers.is_none_or(|layers| n < layers);
            if let Some((_, number)) = emptied.iter().find(is_main) {
                fail!("it lists experts of layer {number}, but no shard has any");
            }
            let names = listed(absent);
            let detail = format!(
                "the index lists tensors that no shard has, and that are left out: {names}"
            );
            self.hints.warnings.push(Warning { code: WarningCode::TensorsMissing, detail });
        }
        Ok(())
    }

    /// Merges the `headers` of the files at `paths`. GGUF files carry their own hints in their
    /// metadata, so `config_hints` is called only for safetensors.
    pub fn merge(
        paths: &[&Path],
        headers: Vec<Header>,
        config_hints: impl FnOnce() -> Result<Hints, CheckpointError>,
    ) -> Result<Self, CheckpointError> {
        let (mut tensors, mut hints, mut unknown_types) = (Vec::new(), None, BTreeSet::new());
        for (shard, header) in headers.into_iter().enumerate() {
            if let Some(count) =
                header.split_count.filter(|&count| count.max(1) != paths.len() as u64)
            {
                let cause = format!(
                    "it is one of {count} shards, whose names must end like -00001-of-{count:05}.gguf"
                );
                return Err(CheckpointError::new(paths[shard], cause));
            }
            unknown_types.extend(header.unknown_types);
            tensors.extend(header.tensors.into_iter().map(|tensor| Tensor { shard, ..tensor }));
            hints = hints.or(header.hints);
        }
        tensors.sort_unstable_by(|a, b| (&a.name, a.shard).cmp(&(&b.name, b.shard)));
        if let Some([first, second]) = tensors.windows(2).find(|pair| pair[0].name == pair[1].name)
        {
            let cause = format!(
                "tensor {:?} is there twice: it is also in {}",
                first.name,
                paths[first.shard].display()
            );
            return Err(CheckpointError::new(paths[second.shard], cause));
        }
        let (is_gguf, mut hints) = (hints.is_some(), hints.map_or_else(config_hints, Ok)?);
        if !unknown_types.is_empty() {
            let ids = listed(unknown_types);
            let detail = format!(
                "only a fork or a newer build of llama.cpp loads it, as it has these unknown ggml \
                types: {ids}. Their sizes are taken from the offsets"
            );
            hints.warnings.push(Warning { code: WarningCode::UnknownTensorTypes, detail });
        }
        Ok(Self { tensors, hints, is_gguf })
    }
}

/// Removes from each of the `headers` the tensors that a later one has too. Returns whether there
/// were any.
pub(super) fn drop_replaced<'a>(headers: impl DoubleEndedIterator<Item = &'a mut Header>) -> bool {
    let (mut later, mut count) = (HashSet::new(), 0);
    for header in headers.rev() {
        count += header.tensors.len();
        header.tensors.retain(|tensor| later.insert(tensor.name.clone()));
    }
    later.len() < count
}

/// The layers that tensors with these `names` are in, each as its stack and its number.
fn layers<'a>(names: impl Iterator<Item = &'a String>) -> BTreeSet<(&'a str, usize)> {
    names.filter_map(|name| Numbered::parse(name)).map(|at| (at.before, at.number)).collect()
}

/// The tensor called `name`, among `tensors` that are sorted by name.
pub(super) fn find<'a>(tensors: &'a [Tensor], name: &str) -> Option<&'a Tensor> {
    tensors.binary_search_by(|tensor| tensor.name.as_str().cmp(name)).ok().map(|at| &tensors[at])
}
