//! Reading past the page cache, into memory of any alignment.
//!
//! A direct read needs its file offset, length and address to be multiples of the device's block,
//! and tensors are not aligned that way. So the drive fills the whole pages of the target, and the
//! odd bytes at both ends go through a small buffer. If the target starts at the same place within
//! a block as its bytes do in the file, they land where they belong. Otherwise they are moved up.

use std::fs::File;
use std::io::{self, IoSliceMut};

use nix::sys::uio::preadv;

/// A page of memory, and the largest block that devices have.
pub(crate) const PAGE: usize = 4096;
/// The block of most devices.
pub(crate) const SMALL_BLOCK: usize = 512;

#[repr(align(4096))]
struct Ends([u8; 4 * PAGE]);

/// Fills `out` from a `file` that was opened for direct reads.
pub(super) fn read(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    let shift = out.as_ptr().addr().wrapping_sub(offset as usize);
    let needs_small_blocks = shift.is_multiple_of(SMALL_BLOCK) && !shift.is_multiple_of(PAGE);
    if needs_small_blocks && read_blocks(file, offset, out, SMALL_BLOCK).is_ok() {
        return Ok(());
    }
    read_blocks(file, offset, out, PAGE)
}

fn read_blocks(file: &File, offset: u64, out: &mut [u8], block: usize) -> io::Result<()> {
    // The read starts `lead` bytes early, and is a head, a body of whole pages, and a tail.
    let lead = offset as usize % block;
    let first_page = (out.as_ptr().addr().wrapping_neg() % PAGE).min(out.len());
    let head_read = (lead + first_page).next_multiple_of(block);
    let head = (head_read - lead).min(out.len());
    let body = (out.len() - head) / PAGE * PAGE;
    let tail = out.len() - head - body;

    let mut ends = Ends([0; _]);
    let (head_room, tail_room) = ends.0.split_at_mut(2 * PAGE);
    let mut parts = [
        &mut head_room[..head_read],
        &mut out[first_page..][..body],
        &mut tail_room[..tail.next_multiple_of(block)],
    ]
    .map(IoSliceMut::new);
    // The file's last block may be short.
    if preadv(file, &mut parts, (offset - lead as u64) as i64)? < lead + out.len() {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    if head != first_page {
        out.copy_within(first_page..first_page + body, head);
    }
    out[..head].copy_from_slice(&head_room[lead..][..head]);
    out[head + body..].copy_from_slice(&tail_room[..tail]);
    Ok(())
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
            let mut round = |most: usize| {
                let grain = rng.choice([1, SMALL_BLOCK, PAGE]).unwrap();
                rng.usize(..=most) / grain * grain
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
