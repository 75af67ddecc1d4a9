//! The passes over a call's checked ids: find the distinct ones, and replace each by its slot.
//!
//! Each vector kernel stands beside a portable one that gives the same results.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;

use super::Isa;
use super::table::{ABSENT, Key};

/// Counts `ids`, and adds `base + id` to `keys` for each id whose count was zero.
#[inline]
pub(super) fn tally(ids: &[i32], counts: &mut [u32], base: Key, keys: &mut Vec<Key>) {
    let is_new = |id: i32| {
        // Padding falls outside `counts`.
        counts.get_mut(id as usize).is_some_and(|count| {
            let before = *count;
            *count = before.wrapping_add(1);
            before == 0
        })
    };
    push_where(keys, ids, is_new, |id| base + id as Key);
}

/// Adds to `out` what `convert` makes of each of `items` that passes `test`.
///
/// The answers are collected as bits first. That spares the processor a branch that it cannot
/// predict, and stores whose addresses hang on earlier loads.
#[inline(always)]
pub(super) fn push_where<T: Copy, U>(
    out: &mut Vec<U>,
    items: &[T],
    mut test: impl FnMut(T) -> bool,
    convert: impl Fn(T) -> U,
) {
    for run in items.chunks(64) {
        let answers = run.iter().fold(0, |bits: u64, &item| 2 * bits + u64::from(test(item)));
        if answers == u64::MAX >> (64 - run.len()) {
            out.extend(run.iter().map(|&item| convert(item)));
            continue;
        }
        // The first item's bit is the highest.
        let mut passed = answers;
        while let Some(bit) = passed.checked_ilog2() {
            out.push(convert(run[run.len() - 1 - bit as usize]));
            passed ^= 1 << bit;
        }
    }
}

/// Like [`tally`], but skips runs of ids that bring nothing new, so counts are only non-zero.
pub(super) fn distinct(isa: Isa, ids: &[i32], counts: &mut [u32], base: Key, keys: &mut Vec<Key>) {
    #[cfg(target_arch = "x86_64")]
    match isa {
        Isa::Avx512(token) if counts.len() <= avx512::MAX_EXPERTS => {
            return avx512::distinct(token, ids, counts, base, keys);
        }
        Isa::Avx2(token) if counts.len() <= avx2::MAX_EXPERTS => {
            return avx2::distinct(token, ids, counts, base, keys);
        }
        _ => {}
    }
    let _ = isa;
    let all = keys.len() + counts.len();
    for run in ids.chunks(RUN) {
        if run.iter().any(|&id| counts.get(id as usize) == Some(&0)) {
            tally(run, counts, base, keys);
            if keys.len() == all {
                break;
            }
        }
    }
}

/// Like [`tally`], for many ids of at most [`MAX_BINNED`] experts, whose `counts` are all zero.
pub(super) fn tally_many(
    isa: Isa,
    ids: &[i32],
    counts: &mut [u32],
    base: Key,
    keys: &mut Vec<Key>,
) {
    const BINS: usize = 2 * MAX_BINNED;
    distinct(isa, ids, counts, base, keys);
    // With one table, each count of a popular expert would wait for the one before. Padding falls
    // into the last bin, which is no expert's.
    let mut tables = [[0_u32; BINS + 16]; 2];
    let (runs, rest) = ids.as_chunks::<4>();
    for run in runs {
        for (at, &id) in run.iter().enumerate() {
            tables[at % 2][id as usize % BINS] += 1;
        }
    }
    for &id in rest {
        tables[0][id as usize % BINS] += 1;
    }
    for (count, (even, odd)) in counts.iter_mut().zip(tables[0].iter().zip(&tables[1])) {
        *count = even + odd;
    }
}

/// The most experts that [`tally_many`] takes.
pub(super) const MAX_BINNED: usize = 512;

/// Ids that a kernel takes at once.
const RUN: usize = 32;

/// Replaces each id by its entry in `slot_of`, and padding by [`ABSENT`].
#[inline]
pub(super) fn look_up(isa: Isa, slot_of: &[i32], ids: &mut [i32]) {
    #[cfg(target_arch = "x86_64")]
    let ids = match isa {
        _ if ids.len() < super::routing::VECTOR_THRESHOLD.max(slot_of.len()) => ids,
        Isa::Avx512(token) => avx512::look_up(token, slot_of, ids),
        Isa::Avx2(token) => avx2::look_up(token, slot_of, ids),
        Isa::Portable => ids,
    };
    let _ = isa;
    for id in ids {
        *id = slot_of.get(*id as usize).copied().unwrap_or(ABSENT);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_ids(rng: &mut fastrand::Rng, experts: usize) -> Vec<i32> {
        let common = rng.i32(0..experts as i32);
        let id = |rng: &mut fastrand::Rng| match rng.u8(..) {
            0..4 => rng.i32(0..experts as i32),
            4..40 => -1,
            _ => rng.i32(0..=common.min(9)),
        };
        (0..rng.usize(0..3000)).map(|_| id(rng)).collect()
    }

    #[test]
    fn every_kernel_agrees_with_plain_code() {
        let mut rng = fastrand::Rng::with_seed(1);
        for experts in [1, 7, 32, 33, 255, 256, 257, 512, 513, 1024].repeat(20) {
            let ids = random_ids(&mut rng, experts);
            let mut first_seen = Vec::new();
            for key in ids.iter().filter(|&&id| id >= 0).map(|&id| 100 + id as Key) {
                if !first_seen.contains(&key) {
                    first_seen.push(key);
                }
            }
            let most = rng.choice([3, 254, 255, 256, 65_534, 65_535, 100_000]).unwrap();
            let slot = |rng: &mut fastrand::Rng| [-1, most, rng.i32(0..most)][rng.usize(..3)];
            let slot_of: Vec<_> = (0..experts).map(|_| slot(&mut rng)).collect();
            let slots: Vec<_> =
                ids.iter().map(|&id| if id < 0 { -1 } else { slot_of[id as usize] }).collect();

            for isa in Isa::available() {
                let (mut counts, mut keys) = (vec![0; experts], vec![]);
                distinct(isa, &ids, &mut counts, 100, &mut keys);
                assert_eq!(keys, first_seen);
                assert_eq!(counts.iter().filter(|&&count| count > 0).count(), keys.len());
                if experts <= MAX_BINNED {
                    let (mut counts, mut keys) = (vec![0; experts], vec![]);
                    tally_many(isa, &ids, &mut counts, 100, &mut keys);
                    let count = |expert| ids.iter().filter(|&&id| id == expert).count() as u32;
                    assert_eq!(counts, (0..experts as i32).map(count).collect::<Vec<_>>());
                    assert_eq!(keys, first_seen);
                }
                let mut out = ids.clone();
                look_up(isa, &slot_of, &mut out);
                assert_eq!(out, slots);
            }
        }
    }
}
