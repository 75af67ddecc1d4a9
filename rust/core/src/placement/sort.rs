//! Sorting a few numbers without branches. A comparison sort would mispredict half of its own.

use fearless_simd::i64x8;
use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::Isa;
use super::isa::with_simd;

/// The work grows with the square of the count, so more go to the standard sort.
const MAX_RANKED: usize = 128;

/// Sorts `values`, which must all differ.
pub(super) fn sort_distinct(isa: Isa, values: &mut [i64]) {
    if values.len() > MAX_RANKED || matches!(isa, Isa::Portable) {
        values.sort_unstable();
    } else {
        with_simd!(isa, simd => sort_by_rank(simd, values));
    }
}

/// Each value's place is the number of smaller ones.
#[simd]
fn sort_by_rank<S: Simd>(simd: S, values: &mut [i64]) {
    let mut copy = [0; MAX_RANKED];
    copy[..values.len()].copy_from_slice(values);
    let unsorted = &copy[..values.len()];
    for (run, real) in copy.as_chunks::<16>().0.iter().zip(unsorted.chunks(16)) {
        let halves = [i64x8::from_slice(simd, &run[..8]), i64x8::from_slice(simd, &run[8..])];
        let mut ranks = [i64x8::splat(simd, 0); 2];
        for &other in unsorted {
            for half in 0..2 {
                ranks[half] = halves[half].simd_gt(other).select(ranks[half] + 1, ranks[half]);
            }
        }
        let ranks = [ranks[0].to_array(), ranks[1].to_array()];
        for (&value, &rank) in real.iter().zip(ranks.as_flattened()) {
            values[rank as usize] = value;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_comes_out_sorted() {
        let mut rng = fastrand::Rng::with_seed(0);
        for isa in Isa::available() {
            for len in 0..MAX_RANKED as i64 + 3 {
                let sorted: Vec<_> = (0..len).map(|at| (at - 40) << 33).collect();
                let mut values = sorted.clone();
                rng.shuffle(&mut values);
                sort_distinct(isa, &mut values);
                assert_eq!(values, sorted);
            }
        }
    }
}
