//! Writing what was recorded as a native trace file, a token at a time.

use std::io::{self, BufWriter, Seek, Write};

use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::Recorded;
use crate::storage::Output;

impl Recorded {
    /// Writes the trace to `output`. If the recording ended early, that is an error, but what it has
    /// is still written.
    pub fn save(&self, output: &Output) -> io::Result<()> {
        output.write_with(|file| self.write_npz(file))?;
        self.check_whole()
    }

    /// Fails if passes were left out, because they had no room on disk.
    pub fn check_whole(&self) -> io::Result<()> {
        let Some(cause) = &self.failure else { return Ok(()) };
        let tokens = self.tokens;
        Err(io::Error::other(format!("only the first {tokens} tokens could be recorded: {cause}")))
    }

    /// Encodes the trace as an `.npz`.
    pub fn write_npz(&self, file: impl Write + Seek) -> io::Result<()> {
        let Self { tokens, layers, top_k, .. } = *self;
        let (size, by_token) = (self.id_bytes(), format!("{tokens},"));
        let is_large = tokens * (layers * top_k * size).max(8) as u64 > i32::MAX as u64;
        let mut archive = BufWriter::with_capacity(1 << 16, ZipWriter::new(file));

        start_array(&mut archive, "num_experts", "<i8", "", false)?;
        archive.write_all(&(self.num_experts as i64).to_le_bytes())?;
        let shape = format!("{tokens}, {layers}, {top_k}");
        start_array(&mut archive, "experts", &format!("<i{size}"), &shape, is_large)?;
        let padding = vec![0xff; top_k * size];
        self.each_token(|token| {
            token.ids.chunks((token.ids.len() / layers.max(1)).max(1)).try_for_each(|ids| {
                archive.write_all(ids)?;
                archive.write_all(padding.get(ids.len()..).unwrap_or_default())
            })
        })?;
        start_array(&mut archive, "step", "<i8", &by_token, is_large)?;
        self.each_token(|token| archive.write_all(&token.step))?;
        start_array(&mut archive, "request", "<i8", &by_token, is_large)?;
        self.each_token(|token| archive.write_all(&token.request))?;
        start_array(&mut archive, "prefill", "|b1", &by_token, is_large)?;
        self.each_token(|token| archive.write_all(&token.prefill))?;
        archive.into_inner().map_err(io::IntoInnerError::into_error)?.finish()?;
        Ok(())
    }
}

fn start_array(
    archive: &mut BufWriter<ZipWriter<impl Write + Seek>>,
    name: &str,
    kind: &str,
    shape: &str,
    is_large: bool,
) -> io::Result<()> {
    archive.flush()?;
    let options = SimpleFileOptions::default().large_file(is_large);
    archive.get_mut().start_file(format!("{name}.npy"), options)?;
    // The magic, the version and the header's length. With the padded header they take 128 bytes.
    archive.write_all(b"\x93NUMPY\x01\x00\x76\x00")?;
    let header = format!("{{'descr': '{kind}', 'fortran_order': False, 'shape': ({shape})}}");
    writeln!(archive, "{header:117}")
}
