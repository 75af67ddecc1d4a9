//! The checksum of each range of a file, from the first time that it was read.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Read, Seek, SeekFrom};

use once_cell::race::OnceBox;

/// A range of a file: its offset and its length.
pub(super) type Extent = (u64, usize);

/// A map that only grows. It is a hash trie with no lock, because a forked child must inherit it
/// whole, whatever the parent's reader threads were doing.
#[derive(Default)]
pub(super) struct Checksums([OnceBox<Entry>; 4]);

struct Entry {
    extent: Extent,
    sum: u32,
    /// The later entries whose hashes lead through this one.
    below: Checksums,
}

impl Checksums {
    pub fn get(&self, extent: Extent) -> Option<u32> {
        self.find(extent, OnceBox::get)
    }

    /// Keeps `sum`, unless the range has a checksum already. Returns whether its checksum is `sum`.
    pub fn keep(&self, extent: Extent, sum: u32) -> bool {
        let new = || Box::new(Entry { extent, sum, below: Self::default() });
        self.find(extent, |branch| Some(branch.get_or_init(new))) == Some(sum)
    }

    fn find<'a>(
        &'a self,
        extent: Extent,
        follow: impl Fn(&'a OnceBox<Entry>) -> Option<&'a Entry>,
    ) -> Option<u32> {
        let mut path = BuildHasherDefault::<DefaultHasher>::new().hash_one(extent);
        let mut level = self;
        loop {
            let entry = follow(&level.0[path as usize % 4])?;
            if entry.extent == extent {
                return Some(entry.sum);
            }
            (level, path) = (&entry.below, path.rotate_right(2));
        }
    }

    /// Every range and its checksum, in order of offset.
    pub fn all(&self) -> Vec<(Extent, u32)> {
        let (mut all, mut levels) = (Vec::new(), vec![self]);
        while let Some(level) = levels.pop() {
            for entry in level.0.iter().filter_map(OnceBox::get) {
                all.push((entry.extent, entry.sum));
                levels.push(&entry.below);
            }
        }
        all.sort_unstable();
        all
    }
}

/// A reader that keeps the checksum of all that is read through it.
pub(super) struct Summing<'a, R>(pub R, pub &'a Checksums);

impl<R: Read + Seek> Read for Summing<'_, R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let (offset, len) = (self.0.stream_position()?, self.0.read(out)?);
        self.1.keep((offset, len), crc32fast::hash(&out[..len]));
        Ok(len)
    }
}

impl<R: Seek> Seek for Summing<'_, R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_range_keeps_its_first_checksum_whichever_thread_came_first() {
        let sums = Checksums::default();
        let wanted: Vec<_> = (0..5000).map(|n| ((n / 2, n as usize % 2), n as u32)).collect();
        std::thread::scope(|threads| {
            for _ in 0..4 {
                threads.spawn(|| assert!(wanted.iter().all(|&(at, sum)| sums.keep(at, sum))));
            }
        });
        assert!(!sums.keep((7, 1), 0));
        assert_eq!((sums.get((7, 1)), sums.get((7, 2))), (Some(15), None));
        assert_eq!(sums.all(), wanted);
    }
}
