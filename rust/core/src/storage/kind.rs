//! The kinds of file that moeplace writes, and how each is told from a file of any other kind.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};

use serde::de::IgnoredAny;
use serde_json::{Map, Value};
use zip::ZipArchive;
use zip::result::ZipError;

pub(crate) const STATE_MAGIC: &[u8; 8] = b"MOECACHE";
pub(super) const POOL_MAGIC: &[u8; 8] = b"MOEPOOL\n";
/// The arrays of a trace. Every trace that moeplace writes has the first two.
const TRACE_MEMBERS: [&str; 5] =
    ["experts.npy", "num_experts.npy", "step.npy", "request.npy", "prefill.npy"];
const MAX_COUNTERS_BYTES: u64 = 1 << 20;
const MAX_LAYOUT_BYTES: u64 = 1 << 28;
/// A document names the program that made it within this many bytes of its start or its end.
const CREATOR_REACH: u64 = 1 << 16;

crate::config::wire_enum! {
    /// What an output file holds.
    OutputKind as "kind of output" {
        /// A saved cache.
        State = "state",
        /// A saved pool.
        Pool = "pool",
        /// Recorded routing, as an `.npz`.
        Trace = "trace",
        /// A cache's counters, as JSON or as Prometheus' text.
        Counters = "counters",
        /// The experts in each GPU's slots, as an engine reads them.
        Layout = "layout",
        /// A picture.
        Plot = "plot",
    }
}

impl OutputKind {
    /// Whether it says something about the text that a model was given.
    pub(super) fn is_private(self) -> bool {
        matches!(self, Self::State | Self::Pool | Self::Trace)
    }

    /// For messages.
    pub(super) fn noun(self) -> &'static str {
        match self {
            Self::State => "a saved cache",
            Self::Pool => "a saved pool",
            Self::Trace => "a trace that moeplace wrote",
            Self::Counters => "a file of moeplace's counters",
            Self::Layout => "a layout of experts",
            Self::Plot => "a plot",
        }
    }

    /// Whether `file` is of this kind, and holds nothing else.
    pub(super) fn matches(self, file: &File) -> io::Result<bool> {
        Ok(match self {
            Self::State => read(file, 8)? == STATE_MAGIC,
            Self::Pool => read(file, 8)? == POOL_MAGIC,
            Self::Trace => is_trace(file)?,
            Self::Counters => whole(file, MAX_COUNTERS_BYTES)?.is_some_and(|t| is_counters(&t)),
            Self::Layout => whole(file, MAX_LAYOUT_BYTES)?.is_some_and(|text| is_layout(&text)),
            Self::Plot => is_plot(file)?,
        })
    }
}

fn read(file: &File, most: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(most).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The file's text, if it is text of at `most` this many bytes.
fn whole(file: &File, most: u64) -> io::Result<Option<String>> {
    let mut reader = BufReader::new(file);
    if file.metadata()?.len() > most || reader.fill_buf()?.contains(&0) {
        return Ok(None);
    }
    let mut bytes = Vec::new();
    reader.take(most).read_to_end(&mut bytes)?;
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    Ok((!is_damaged).then(|| text.into_owned()))
}

fn is_trace(file: &File) -> io::Result<bool> {
    // An archive is read from its end, so any file could pass for one that was appended to it.
    if read(file, 4)? != b"PK\x03\x04" {
        return Ok(false);
    }
    let archive = match ZipArchive::new(BufReader::new(file)) {
        Ok(archive) => archive,
        Err(ZipError::Io(error)) if error.raw_os_error().is_some() => return Err(error),
        Err(_) => return Ok(false),
    };
    let has = TRACE_MEMBERS.map(|name| archive.index_for_name(name).is_some());
    Ok(has[0] && has[1] && has.iter().filter(|&&has| has).count() == archive.len())
}

fn is_counters(text: &str) -> bool {
    if let Ok(object) = serde_json::from_str::<Map<String, Value>>(text) {
        let names = ["slots", "resident_bytes", "prefetch_drops", "stall_seconds"];
        return names.iter().all(|&name| object.contains_key(name))
            && object.values().all(Value::is_number);
    }
    let starts = ["# HELP moeplace_", "# TYPE moeplace_", "moeplace_"];
    text.starts_with(starts[0])
        && text.lines().all(|line| starts.iter().any(|start| line.starts_with(start)))
}

fn is_layout(text: &str) -> bool {
    #[derive(serde::Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Sglang {
        #[serde(rename = "physical_to_logical_map")]
        _rows: IgnoredAny,
    }
    if text.trim_start().starts_with('{') {
        return serde_json::from_str::<Sglang>(text).is_ok();
    }
    // TensorRT-LLM's YAML. A server's options that only include it hold more than a layout.
    let known = ["initial_global_assignments:", "num_slots:", "layer_updates_per_iter:"];
    let mut keys = text.lines().filter(|line| !line.is_empty() && !line.starts_with([' ', '#']));
    keys.clone().any(|line| line.starts_with(known[0]))
        && keys.all(|line| known.iter().any(|key| line.starts_with(key)))
}

fn is_plot(mut file: &File) -> io::Result<bool> {
    let start = read(file, CREATOR_REACH)?;
    let has =
        |at: usize, signature: &[u8]| start.get(at..).is_some_and(|s| s.starts_with(signature));
    let pictures: [(usize, &[u8]); 7] = [
        (0, b"\x89PNG\r\n\x1a\n"),
        (0, b"\xff\xd8\xff"),
        (0, b"GIF8"),
        (0, b"II*\0"),
        (0, b"MM\0*"),
        (8, b"WEBPVP8"),
        (4, b"ftypavif"),
    ];
    if pictures.iter().any(|&(at, signature)| has(at, signature)) {
        return Ok(true);
    }
    // These formats hold papers and data too.
    let documents: [&[u8]; 4] = [b"%PDF-", b"%!PS", b"<?xml", b"%% Creator"];
    if !documents.iter().any(|signature| has(0, signature)) {
        return Ok(false);
    }
    file.seek(io::SeekFrom::Start(file.metadata()?.len().saturating_sub(CREATOR_REACH)))?;
    let ends = [start, read(file, CREATOR_REACH)?].concat();
    let ends = String::from_utf8_lossy(&ends);
    let marks = ["/Creator (Matplotlib", "Creator: Matplotlib", "<dc:title>Matplotlib"];
    // A paper's figures name their creator too, but pdfTeX marks what it includes.
    Ok(marks.iter().any(|mark| ends.contains(mark)) && !ends.contains("/PTEX."))
}
