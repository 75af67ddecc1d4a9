//! Reasons for refusing a model that several engines share.

use crate::model::{ModelProfile, Storage};
use crate::planner::Request;

/// Why a GPU serving engine that loads a folder of safetensors cannot take a model.
pub(super) fn foreign_files(profile: &ModelProfile, request: &Request) -> Option<String> {
    let cause = if profile.storage == Storage::Gguf {
        "it is a GGUF file, and that engine is planned only for safetensors"
    } else if profile.is_for_mlx {
        "it is converted for MLX"
    } else if request.hub.as_ref().is_some_and(|hub| !hub.path.is_empty()) {
        "that engine takes only the top folder of a model on the Hub, so download this one first"
    } else {
        return None;
    };
    Some(cause.into())
}
