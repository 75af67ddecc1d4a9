//! The models that are being served.

use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use crate::abi::Tensor;
use crate::model::{Model, Stack};
use crate::report::Reporter;

pub struct Entry {
    pub id: u64,
    pub model: Arc<Model>,
    _reporter: Option<Reporter>,
}

static MODELS: RwLock<Vec<Entry>> = RwLock::new(Vec::new());

pub fn entries() -> RwLockReadGuard<'static, Vec<Entry>> {
    MODELS.read().unwrap_or_else(PoisonError::into_inner)
}

pub fn add(id: u64, model: Arc<Model>, reporter: Option<Reporter>) {
    MODELS.write().unwrap_or_else(PoisonError::into_inner).push(Entry {
        id,
        model,
        _reporter: reporter,
    });
}

/// Stops serving the models that have experts at these `addresses`, and saves their files.
pub fn remove(addresses: &Range<usize>) {
    let is_there =
        |entry: &mut Entry| entry.model.stacks.keys().any(|start| addresses.contains(start));
    let mut models = MODELS.write().unwrap_or_else(PoisonError::into_inner);
    let ended: Vec<_> = models.extract_if(.., is_there).collect();
    drop(models);
    drop(ended);
}

/// Finds the model and part that `weights` belong to, if they are a whole cached tensor. Any other
/// use of that tensor reads the mapped file, which is slow but correct.
pub fn find(weights: &Tensor) -> Option<(Arc<Model>, Stack)> {
    entries().iter().find_map(|Entry { model, .. }| {
        let stack = *model.stacks.get(&weights.data.addr())?;
        let shape = (
            weights.len(1) * weights.strides[1],
            weights.strides[2],
            weights.len(2),
            weights.len(3),
        );
        (shape == (stack.bytes, stack.bytes, model.checkpoint.profile().num_experts, 1))
            .then(|| (Arc::clone(model), stack))
    })
}
