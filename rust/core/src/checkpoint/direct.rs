//! Direct I/O (`O_DIRECT`), which bypasses the page cache, into a target buffer of any alignment.
//!
//! A direct read needs its file offset, length and address to be multiples of the device's block
//! size, and tensors are not aligned that way. So the drive fills the whole pages of the target,
//! and the remaining bytes at both ends go through a small bounce buffer. If the target's address
//! and the file offset are equal modulo the block size, the whole pages are read in place.
//! Otherwise they are shifted into place afterwards.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::ops::Range;

use nix::sys::uio::preadv;

/// The size of a memory page, which is also the largest block size of a device.
pub(crate) const PAGE: usize = 4096;
/// The block size of most devices.
pub(crate) const SMALL_BLOCK: usize = 512;

/// Aligned space for the bytes before and after a target's whole pages.
#[repr(align(4096))]
pub(super) struct BounceBuffer([u8; 3 * PAGE]);

impl Default for BounceBuffer {
    fn default() -> Self {
        Self([0; _])
    }
}

impl BounceBuffer {
    /// Puts `bytes` where a read would have put its first.
    pub fn start_with(&mut self, bytes: &[u8]) {
        self.0[..bytes.len()].copy_from_slice(bytes);
    }
}

/// A read split in three: a head, a body of whole pages in the target, and a tail.
#[derive(Clone, Copy)]
pub(super) struct Split {
    /// The block-aligned file offset of the read: `lead` bytes before the first wanted byte.
    pub start: u64,
    lead: usize,
    block: usize,
    /// The offset in the target that the body is read to.
    first_page: usize,
    /// How many wanted bytes precede the body. This is the body's final offset in the target.
    head: usize,
    body: usize,
}

impl Split {
    fn new(offset: u64, target: &Range<usize>, block: usize) -> Self {
        let lead = offset as usize % block;
        let first_page = (target.start.wrapping_neg() % PAGE).min(target.len());
        let head = ((lead + first_page).next_multiple_of(block) - lead).min(target.len());
        let body = (target.len() - head) / PAGE * PAGE;
        Self { start: offset - lead as u64, lead, block, first_page, head, body }
    }

    /// A split whose body needs no shifting, if the alignment of `target` allows one.
    pub fn in_place(offset: u64, target: &Range<usize>) -> Option<Self> {
        let shift = target.start.wrapping_sub(offset as usize);
        let block = [PAGE, SMALL_BLOCK].into_iter().find(|&block| shift.is_multiple_of(block))?;
        Some(Self::new(offset, target, block))
    }

    /// Whether `next` begins where this read of `len` bytes ends, in blocks of the same size.
    pub fn is_followed_by(self, len: usize, next: Self) -> bool {
        let end = self.start + (self.lead + len) as u64;
        (end, self.block) == (next.start + next.lead as u64, next.block)
    }

    /// The size of its first block, if that is also the last of the read that it follows.
    pub fn shared_bytes(self) -> usize {
        self.lead.next_multiple_of(self.block)
    }

    /// The last `count` bytes that this read of `len` bytes has put in its tail.
    pub fn last_bytes(self, len: usize, bounce: &BounceBuffer, count: usize) -> &[u8] {
        let end = 2 * PAGE + (len - self.head - self.body).next_multiple_of(self.block);
        &bounce.0[end - count..end]
    }

    pub fn pieces<'a>(
        self,
        out: &'a mut [u8],
        bounce: &'a mut BounceBuffer,
    ) -> [IoSliceMut<'a>; 3] {
        let (head_room, tail_room) = bounce.0.split_at_mut(2 * PAGE);
        let tail = out.len() - self.head - self.body;
        [
            &mut head_room[..(self.lead + self.head).next_multiple_of(self.block)],
            &mut out[self.first_page..][..self.body],
            &mut tail_room[..tail.next_multiple_of(self.block)],
        ]
        .map(IoSliceMut::new)
    }

    /// Assembles the three pieces in `out`. Returns false if the read got too few `bytes`. It may
    /// get fewer than it asked for and still succeed, because a file's last block may be partial.
    pub fn finish(self, bytes: usize, out: &mut [u8], bounce: &BounceBuffer) -> bool {
        let Self { lead, first_page, head, body, .. } = self;
        if bytes < lead + out.len() {
            return false;
        }
        if head != first_page {
            out.copy_within(first_page..first_page + body, head);
        }
        out[..head].copy_from_slice(&bounce.0[lead..][..head]);
        let tail = &mut out[head + body..];
        tail.copy_from_slice(&bounce.0[2 * PAGE..][..tail.len()]);
        true
    }
}

/// Fills `out` from a `file` that was opened for direct reads.
pub(super) fn read(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    match read_straight(file, offset, out) {
        // No disk can write to some of the pinned memory that GPU drivers hand out.
        Err(error) if error.raw_os_error() == Some(nix::libc::EFAULT) => {
            let mut ordinary = vec![0; out.len()];
            read_straight(file, offset, &mut ordinary).map(|()| out.copy_from_slice(&ordinary))
        }
        outcome => outcome,
    }
}

fn read_straight(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    let (target, mut bounce) =
        (out.as_ptr().addr()..out.as_ptr().addr() + out.len(), BounceBuffer::default());
    let mut attempt = |split: Split| {
        let bytes = preadv(file, &mut split.pieces(out, &mut bounce), split.start as i64)?;
        split.finish(bytes, out, &bounce).then_some(()).ok_or(io::ErrorKind::UnexpectedEof.into())
    };
    match Split::in_place(offset, &target) {
        // Not every device has small blocks.
        Some(split) if split.block < PAGE && attempt(split).is_ok() => Ok(()),
        _ => attempt(Split::new(offset, &target, PAGE)),
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::os::unix::fs::OpenOptionsExt;

    use super::*;

    #[test]
    fn any_range_lands_whole_at_any_address_and_nothing_beside_it_changes() {
        let mut rng = fastrand::Rng::with_seed(0);
        let bytes: Vec<_> = (0..10 * PAGE + 77).map(|_| rng.u8(1..)).collect();
        let mut file = tempfile::NamedTempFile::new_in(env!("CARGO_MANIFEST_DIR")).unwrap();
        io::Write::write_all(&mut file, &bytes).unwrap();
        let open = File::options().read(true).custom_flags(nix::libc::O_DIRECT).open(file.path());
        // The arithmetic is the same on a file system that has no direct reads.
        let direct = open.or_else(|_| file.reopen()).unwrap();
        for _ in 0..3000 {
            let mut round = |max: usize| {
                let grain = rng.choice([1, SMALL_BLOCK, PAGE]).unwrap();
                rng.usize(..=max) / grain * grain
            };
            let offset = round(bytes.len() - 1);
            let len = (bytes.len() - offset - round(bytes.len() - offset)).max(1);
            let mut memory = vec![0; 14 * PAGE];
            let start = memory.as_ptr().align_offset(PAGE) + (offset + round(PAGE)) % PAGE;
            read(&direct, offset as u64, &mut memory[start..][..len]).unwrap();
            assert_eq!(memory[start..][..len], bytes[offset..][..len]);
            assert_eq!(memory.iter().filter(|&&byte| byte != 0).count(), len);
        }
        assert!(read(&direct, bytes.len() as u64 - 5, &mut [0; 6]).is_err());
    }
}
