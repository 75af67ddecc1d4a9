//! The memory that holds the slots: an anonymous mapping, or buffers lent by the engine.

use std::any::Any;
use std::ops::Range;

use memmap2::{MmapMut, MmapRaw};

use super::CacheError;

/// Memory that an engine gives to a cache.
pub struct Buffer {
    /// Addresses, whose provenance is exposed.
    pub(super) range: Range<usize>,
    _owner: Box<dyn Any + Send + Sync>,
}

impl Buffer {
    /// The `len` bytes at `start`, which `owner` keeps allocated.
    ///
    /// # Safety
    /// They must be initialised and writable for as long as `owner` lives, and only the cache may
    /// write to them.
    #[allow(unsafe_code)]
    pub unsafe fn from_raw(start: *mut u8, len: usize, owner: impl Any + Send + Sync) -> Self {
        let start = start.expose_provenance();
        Self { range: start..start + len, _owner: Box::new(owner) }
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.range.start < other.range.end && other.range.start < self.range.end
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(mut bytes: Vec<u8>) -> Self {
        let start = bytes.as_mut_ptr().expose_provenance();
        Self { range: start..start + bytes.len(), _owner: Box::new(bytes) }
    }
}

/// Keeps a cache's slots allocated, also after the cache is gone.
pub struct Memory(Kind);

enum Kind {
    Own(MmapRaw),
    Lent(Vec<Buffer>),
}

impl Memory {
    /// Reserves whole pages, which take no physical memory until they are written.
    pub(super) fn reserve(bytes: usize) -> Result<Self, CacheError> {
        let map = MmapMut::map_anon(bytes.max(1));
        let map = map.map_err(|cause| CacheError::Memory { bytes: bytes as u64, cause })?;
        // Huge pages make direct reads cheaper to set up, and kernels faster. This is only a hint.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self(Kind::Own(map.into())))
    }

    pub(super) fn lent(buffers: Vec<Buffer>) -> Self {
        Self(Kind::Lent(buffers))
    }

    pub(super) fn is_lent(&self) -> bool {
        matches!(self.0, Kind::Lent(_))
    }

    /// The address range of each buffer. Their provenance is exposed.
    pub fn ranges(&self) -> Vec<Range<usize>> {
        match &self.0 {
            Kind::Own(map) => {
                let start = map.as_mut_ptr().expose_provenance();
                std::iter::once(start..start + map.len()).collect()
            }
            Kind::Lent(buffers) => buffers.iter().map(|buffer| buffer.range.clone()).collect(),
        }
    }

    /// Gives the cache's own pages back to the system. They stay mapped.
    ///
    /// # Safety
    /// No reference to them may exist, as their contents change.
    #[allow(unsafe_code)]
    pub(super) unsafe fn discard(&self) {
        if let Kind::Own(map) = &self.0 {
            // SAFETY: the caller vouches that nothing relies on the contents.
            let _ = unsafe { map.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
        }
    }
}
