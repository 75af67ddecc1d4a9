//! All tensors of a checkpoint's files, by name.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use super::error::{CheckpointError, InFile};
use super::format::Header;
use super::locate::{Files, Index};
use super::shard::Shard;
use super::tensor::Tensor;
use crate::model::{Fault, Hints, fail};

pub(super) struct Catalog {
    /// Sorted by name; no two have the same.
    pub tensors: Vec<Tensor>,
    pub hints: Hints,
    pub is_gguf: bool,
}

impl Catalog {
    /// Reads every header, and checks that they agree with each other and with the index.
    pub fn read(files: &Files) -> Result<(Self, Vec<Arc<Shard>>), CheckpointError> {
        let index =
            |path: &&Path| Shard::index(path).map(|(shard, header)| (Arc::new(shard), header));
        let paths: Vec<_> = files.shards.iter().map(AsRef::as_ref).collect();
        let (shards, headers) = paths.iter().map(index).collect::<Result<_, _>>()?;
        let catalog = Self::merge(&paths, headers, || files.config_hints())?;
        if let Some(index) = &files.index {
            check_index(files, index, &catalog.tensors).in_file(&index.path)?;
        }
        Ok((catalog, shards))
    }

    /// Joins the `headers` of the files at `paths`. GGUF files bring hints of their own.
    pub fn merge(
        paths: &[&Path],
        headers: Vec<Header>,
        config_hints: impl FnOnce() -> Result<Hints, CheckpointError>,
    ) -> Result<Self, CheckpointError> {
        let (mut tensors, mut hints) = (Vec::new(), None);
        for (shard, header) in headers.into_iter().enumerate() {
            if let Some(count) =
                header.split_count.filter(|&count| count.max(1) != paths.len() as u64)
            {
                let cause = format!(
                    "it is one of {count} shards, whose names must end like -00001-of-{count:05}.gguf"
                );
                return Err(CheckpointError::new(paths[shard], cause));
            }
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
        Ok(Self { tensors, is_gguf: hints.is_some(), hints: hints.map_or_else(config_hints, Ok)? })
    }
}

/// The tensor called `name`, among `tensors` that are sorted by name.
pub(super) fn find<'a>(tensors: &'a [Tensor], name: &str) -> Option<&'a Tensor> {
    tensors.binary_search_by(|tensor| tensor.name.as_str().cmp(name)).ok().map(|at| &tensors[at])
}

fn check_index(files: &Files, index: &Index, tensors: &[Tensor]) -> Result<(), Fault> {
    let mut paths = HashMap::new();
    for Tensor { name, shard, .. } in tensors {
        let actual = &files.shards[*shard];
        let Some(file) = index.weight_map.get(name) else {
            fail!("it does not list tensor {name:?}, which is in {}", actual.display());
        };
        if paths.entry(file).or_insert_with(|| files.folder.join(file)) != actual {
            fail!("it puts tensor {name:?} in {file:?}, but that is in {}", actual.display());
        }
    }
    if index.weight_map.len() > tensors.len()
        && let Some((name, file)) =
            index.weight_map.iter().filter(|(name, _)| find(tensors, name).is_none()).min()
    {
        fail!("it puts tensor {name:?} in {file:?}, which does not have it");
    }
    Ok(())
}
