//! The sizes that matter for placing a model's experts.

/// A model's MoE layers, and how many bytes they take.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize)]
pub struct ModelProfile {
    /// The model's own number for each layer that has routed experts, without MTP layers.
    pub moe_layers: Vec<usize>,
    /// Routed experts in each of those layers.
    pub num_experts: usize,
    /// Experts routed for each token.
    pub top_k: usize,
    /// All layers, dense ones too, but without MTP layers.
    pub num_layers: usize,
    /// Multi-token prediction layers.
    pub mtp_layers: usize,
    /// The size of all tensors.
    pub total_bytes: u64,
    /// By MoE layer: the size of one expert, with its scales and biases.
    pub expert_bytes: Vec<u64>,
    /// Room for any one expert, with its parts aligned.
    pub slot_bytes: u64,
}
