//! A parsed file header, in the form that safetensors and GGUF share.

use crate::checkpoint::tensor::Tensor;
use crate::model::Hints;

/// The tensors and metadata that one file declares.
#[derive(Debug, Default)]
pub(in crate::checkpoint) struct Header {
    /// In order of offset. They lie within the file, and do not overlap.
    pub tensors: Vec<Tensor>,
    /// A GGUF file's metadata; safetensors has none that matters here.
    pub hints: Option<Hints>,
    /// How many files the model is split into, if the header says.
    pub split_count: Option<u64>,
    /// The ids of ggml types that are not known.
    pub unknown_types: Vec<u32>,
}
