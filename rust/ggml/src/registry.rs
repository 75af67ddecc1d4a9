//! The models that are being served.

use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use crate::abi::Tensor;
use crate::calls::Served;
use crate::model::Model;
use crate::report::Reporter;
use crate::weights::Stack;

pub struct Entry {
    pub id: u64,
    pub model: Arc<Served>,
    _reporter: Reporter,
}

static MODELS: RwLock<Vec<Entry>> = RwLock::new(Vec::new());

pub fn entries() -> RwLockReadGuard<'static, Vec<Entry>> {
    MODELS.read().unwrap_or_else(PoisonError::into_inner)
}

pub fn add(id: u64, model: Arc<Model>, reporter: Reporter) {
    MODELS.write().unwrap_or_else(PoisonError::into_inner).push(Entry {
        id,
        model: Arc::new(Served::new(model)),
        _reporter: reporter,
    });
}

/// Stops serving the models that have experts at these `addresses`, and saves their files.
pub fn remove(addresses: &Range<usize>) {
    let is_there = |entry: &mut Entry| entry.model.weights.has_stack_in(addresses);
    let mut models = MODELS.write().unwrap_or_else(PoisonError::into_inner);
    let ended: Vec<_> = models.extract_if(.., is_there).collect();
    drop(models);
    drop(ended);
}

/// Finds the cached tensor that these `addresses` are within, and their range in it.
pub fn find_bytes(addresses: &Range<usize>) -> Option<(Arc<Served>, Stack, Range<usize>)> {
    entries().iter().find_map(|Entry { model, .. }| {
        let (start, &stack) = model.weights.stacks.range(..=addresses.start).next_back()?;
        let range = addresses.start - start..addresses.end - start;
        let size = stack.bytes * model.weights.checkpoint.profile().num_experts;
        (!range.is_empty() && range.end <= size).then(|| (Arc::clone(model), stack, range))
    })
}

/// Finds the model and part that `weights` belong to, if they are a whole cached tensor. Any other
/// use of that tensor reads the mapped file, which is slow but correct.
pub fn find(weights: &Tensor) -> Option<(Arc<Served>, Stack)> {
    let (model, stack, range) = find_bytes(&(weights.data.addr()..weights.data.addr() + 1))?;
    let shape = (weights.len(1) * weights.strides[1], weights.strides[2], weights.len(2));
    let experts = model.weights.checkpoint.profile().num_experts;
    (range.start == 0 && shape == (stack.bytes, stack.bytes, experts) && weights.len(3) == 1)
        .then_some((model, stack))
}
