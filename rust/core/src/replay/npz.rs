//! Writing a recording as a native trace file, for engines that run without Python.

use std::io::{self, Cursor, Write};

use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::Recording;

impl Recording {
    /// Encodes the recording as an `.npz`, for a model with `num_experts` in each layer.
    pub fn to_npz(&self, num_experts: usize) -> io::Result<Vec<u8>> {
        let tokens = self.step.len();
        let (kind, ids): (_, Vec<u8>) = if i16::try_from(num_experts).is_ok() {
            ("<i2", self.experts.iter().flat_map(|&id| (id as i16).to_le_bytes()).collect())
        } else {
            ("<i4", self.experts.iter().flat_map(|id| id.to_le_bytes()).collect())
        };
        let longs = |values: &[i64]| values.iter().flat_map(|value| value.to_le_bytes()).collect();
        let arrays = [
            ("experts", kind, format!("{tokens}, {}, {}", self.layers, self.top_k), ids),
            ("num_experts", "<i8", String::new(), longs(&[num_experts as i64])),
            ("step", "<i8", format!("{tokens},"), longs(&self.step)),
            ("request", "<i8", format!("{tokens},"), longs(&self.request)),
            (
                "prefill",
                "|b1",
                format!("{tokens},"),
                self.prefill.iter().map(|&flag| flag.into()).collect(),
            ),
        ];
        let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
        for (name, kind, shape, values) in arrays {
            let options = SimpleFileOptions::default().large_file(values.len() > i32::MAX as usize);
            archive.start_file(format!("{name}.npy"), options)?;
            // The magic, the version and the header's length. With the padded header they take 128
            // bytes.
            archive.write_all(b"\x93NUMPY\x01\x00\x76\x00")?;
            let header =
                format!("{{'descr': '{kind}', 'fortran_order': False, 'shape': ({shape})}}");
            writeln!(archive, "{header:117}")?;
            archive.write_all(&values)?;
        }
        Ok(archive.finish()?.into_inner())
    }
}
