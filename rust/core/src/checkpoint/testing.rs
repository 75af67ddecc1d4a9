//! A checkpoint for tests.

use std::num::NonZeroUsize;

use serde_json::{Map, json};
use tempfile::TempDir;

use super::Checkpoint;

pub const EXPERTS: usize = 12;
pub const PARTS: [&str; 3] = ["down", "gate", "up"];

/// A sparse file with a layer for each of `sizes`, whose three parts are about that large.
pub fn model(sizes: &[usize]) -> (TempDir, Checkpoint) {
    let (mut header, mut end) = (Map::new(), 0);
    for (layer, size) in sizes.iter().enumerate() {
        for (part, name) in PARTS.iter().enumerate() {
            let (start, width) = (end, size + 8 * part);
            end += EXPERTS * width;
            let entry =
                json!({"dtype": "U8", "shape": [EXPERTS, 1, width], "data_offsets": [start, end]});
            header.insert(format!("h.{layer}.experts.{name}"), entry);
        }
    }
    let mut header = serde_json::to_vec(&header).unwrap();
    header.resize(header.len().next_multiple_of(8), b' ');
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.safetensors");
    std::fs::write(&path, [&(header.len() as u64).to_le_bytes(), &header[..]].concat()).unwrap();
    let file = std::fs::File::options().append(true).open(&path).unwrap();
    file.set_len((8 + header.len() + end) as u64).unwrap();
    (folder, Checkpoint::open(&path, NonZeroUsize::MIN, Some(2)).unwrap())
}
