//! Why a pool or a call was refused. A refused call leaves its pool as it was.

use super::{MAX_EXPERTS, MAX_SLOTS};

/// A refused pool or call. Messages use the arguments' names.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message explains its variant")]
pub enum PlacementError {
    #[error("{name} must be from {min} to {max}, got {value}")]
    OutOfRange { name: &'static str, value: usize, min: usize, max: usize },
    #[error(
        "num_layers={layers} x num_experts={experts} is more than the {MAX_EXPERTS} experts that \
         a pool can track"
    )]
    TooManyExperts { layers: usize, experts: usize },
    #[error("slots_per_layer adds up to {0}, more than the {MAX_SLOTS} slots that a pool can have")]
    TooManySlots(u64),
    #[error("{name} must have shape {expected}, got {}", tuple(got))]
    Shape { name: &'static str, expected: String, got: Vec<usize> },
    #[error("policy 'tide' chooses within each layer, so it needs slots_per_layer, not slots")]
    TideNeedsLayers,
    #[error("{masks} {experts} experts{}, but there are only {slots} slots", in_layer(*layer))]
    Overfull { masks: &'static str, experts: usize, slots: usize, layer: Option<usize> },
    #[error("layer {layer} is out of range: the pool has layers 0 to {}", layers - 1)]
    Layer { layer: String, layers: usize },
    #[error(
        "{name}{index:?} is {value}, but expert ids run from 0 to {} (-1 is padding)", experts - 1
    )]
    ExpertId { name: &'static str, index: Vec<usize>, value: i128, experts: usize },
    #[error("place_waves cannot give expert {expert} of layer {layer} a slot: {reason}")]
    Unservable { layer: usize, expert: usize, reason: &'static str },
    #[error("this pool was made with {0}, so resize needs {0} too")]
    ResizeKind(&'static str),
    #[error("cannot drop slot {slot}: it holds expert {expert} of layer {layer}, which is pinned")]
    DropsPinned { layer: i32, expert: i32, slot: i32 },
    #[error("its field '{0}' does not fit the rest")]
    Inconsistent(&'static str),
    #[error("this placement comes from another pool")]
    ForeignPlacement,
    #[error("cannot allocate {0} bytes")]
    OutOfMemory(usize),
}

/// A shape as numpy prints it.
fn tuple(shape: &[usize]) -> String {
    let lengths: Vec<_> = shape.iter().map(usize::to_string).collect();
    format!("({}{})", lengths.join(", "), if shape.len() == 1 { "," } else { "" })
}

fn in_layer(layer: Option<usize>) -> String {
    layer.map(|layer| format!(" in layer {layer}")).unwrap_or_default()
}
