//! All tensors of a checkpoint's files, by name.

use std::collections::HashMap;
use std::sync::Arc;

use super::error::{CheckpointError, Fault, InFile, fail};
use super::hints::Hints;
use super::locate::{Files, Index};
use super::shard::Shard;
use super::tensor::Tensor;

pub(super) struct Catalog {
    pub shards: Vec<Arc<Shard>>,
    /// Sorted by name; no two have the same.
    pub tensors: Vec<Tensor>,
    pub hints: Hints,
}

impl Catalog {
    /// Reads every header, and checks that they agree with each other and with the index.
    pub fn read(files: &Files) -> Result<Self, CheckpointError> {
        let (mut shards, mut tensors, mut hints) = (Vec::new(), Vec::new(), None);
        for path in &files.shards {
            let (shard, header) = Shard::index(path)?;
            if let Some(count) =
                header.split_count.filter(|&count| count.max(1) != files.shards.len() as u64)
            {
                let cause = format!(
                    "it is one of {count} shards, whose names must end like -00001-of-{count:05}.gguf"
                );
                return Err(CheckpointError::new(path, cause));
            }
            tensors.extend(
                header.tensors.into_iter().map(|tensor| Tensor { shard: shards.len(), ..tensor }),
            );
            hints = hints.or(header.hints);
            shards.push(Arc::new(shard));
        }
        tensors.sort_unstable_by(|a, b| (&a.name, a.shard).cmp(&(&b.name, b.shard)));
        if let Some([first, second]) = tensors.windows(2).find(|pair| pair[0].name == pair[1].name)
        {
            let cause = format!(
                "tensor {:?} is there twice: it is also in {}",
                first.name,
                shards[first.shard].path.display()
            );
            return Err(CheckpointError::new(&shards[second.shard].path, cause));
        }
        if let Some(index) = &files.index {
            check_index(files, index, &tensors).in_file(&index.path)?;
        }
        Ok(Self { shards, tensors, hints: hints.map_or_else(|| files.config_hints(), Ok)? })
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
