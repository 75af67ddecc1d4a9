//! Arrays of expert ids as callers hold them, and their checked copy as `i32`.

use fearless_simd::Simd;
use fearless_simd_macros::simd;

use super::isa::with_simd;
use super::{Isa, MAX_HIDDEN_TOKENS, PlacementError};

/// Below this many ids, scalar code is done before vector code has paid for its set-up.
pub(super) const VECTOR_THRESHOLD: usize = 64;

macro_rules! ids {
    ($($variant:ident($type:ty) as $signed:ty, $lowest:literal;)+) => {
        /// Expert ids of any integer type. -1 is padding.
        #[derive(Clone, Copy, Debug)]
        #[allow(missing_docs, reason = "a variant per type")]
        pub enum Ids<'a> {
            $($variant(&'a [$type]),)+
        }

        $(impl<'a> From<&'a [$type]> for Ids<'a> {
            fn from(ids: &'a [$type]) -> Self {
                Self::$variant(ids)
            }
        })+

        #[allow(clippy::cast_lossless, reason = "the types differ")]
        impl Ids<'_> {
            /// How many ids there are, padding included.
            pub fn count(self) -> usize {
                match self {
                    $(Self::$variant(ids) => ids.len(),)+
                }
            }

            /// The id at `index`.
            pub fn get(self, index: usize) -> i128 {
                match self {
                    $(Self::$variant(ids) => ids[index].into(),)+
                }
            }

            /// Copies the ids to `out`, and says whether all were from -1 to `last`. Both
            /// differences are non-negative just when an id is in range, so one OR collects every
            /// check without a branch.
            #[inline(always)]
            fn narrow(self, last: i32, out: &mut [i32]) -> bool {
                match self {
                    $(Self::$variant(ids) => {
                        let mut signs = 0;
                        for (&id, out) in ids.iter().zip(out) {
                            let id = id as $signed;
                            signs |= id.wrapping_sub($lowest) | (last as $signed).wrapping_sub(id);
                            *out = id as i32;
                        }
                        signs >= 0
                    })+
                }
            }
        }
    };
}

ids! {
    I8(i8) as i32, -1;
    I16(i16) as i32, -1;
    I32(i32) as i32, -1;
    I64(i64) as i64, -1;
    U8(u8) as i32, 0;
    U16(u16) as i32, 0;
    U32(u32) as i32, 0;
    U64(u64) as i64, 0;
}

#[simd]
fn narrow_many<S: Simd>(_: S, ids: Ids<'_>, last: i32, out: &mut [i32]) -> bool {
    ids.narrow(last, out)
}

/// An array of expert ids in C order.
#[derive(Clone, Copy, Debug)]
pub struct Routing<'a> {
    ids: Ids<'a>,
    shape: &'a [usize],
    /// The router's input, or empty.
    hidden: &'a [f32],
}

impl<'a> Routing<'a> {
    /// An array of `ids` with this `shape`.
    pub fn new(ids: impl Into<Ids<'a>>, shape: &'a [usize]) -> Self {
        Self { ids: ids.into(), shape, hidden: &[] }
    }

    /// The same ids with the input that the router chose them from, `[tokens, hidden size]`. It only
    /// improves the choices of `predictive`, in decode calls of one layer. An empty one is none.
    #[must_use]
    pub fn with_hidden(self, hidden: &'a [f32]) -> Self {
        Self { hidden, ..self }
    }

    /// The router's input for this many `tokens`, if they are few enough to learn from.
    #[inline(always)]
    pub(super) fn hidden_of(&self, tokens: usize) -> Result<&'a [f32], PlacementError> {
        if !self.hidden.is_empty() && !self.hidden.len().is_multiple_of(tokens) {
            let expected = format!("({tokens}, hidden size)");
            return Err(PlacementError::Shape {
                name: "hidden",
                expected,
                got: vec![self.hidden.len()],
            });
        }
        Ok(if tokens <= MAX_HIDDEN_TOKENS { self.hidden } else { &[] })
    }

    /// The array's items.
    pub fn ids(&self) -> Ids<'a> {
        self.ids
    }

    /// The array's shape.
    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    /// How many ids there are, padding included.
    pub fn count(&self) -> usize {
        self.ids.count()
    }

    /// Tokens and top-k of one layer's routing. A flat array is one token.
    #[inline(always)]
    pub(crate) fn layer_shape(&self, name: &'static str) -> Result<(usize, usize), PlacementError> {
        match *self.shape {
            [top_k] => Ok((top_k.min(1), top_k)),
            [tokens, top_k] => Ok((tokens, top_k)),
            _ => Err(self.misshapen(name, "(tokens, top_k) or (top_k,)".into())),
        }
    }

    /// Tokens and top-k of a whole step's routing.
    pub(crate) fn step_shape(&self, layers: usize) -> Result<(usize, usize), PlacementError> {
        match *self.shape {
            [0] => Ok((0, 0)),
            [tokens, given, top_k] if given == layers => Ok((tokens, top_k)),
            _ => Err(self.misshapen("routing", format!("(tokens, {layers}, top_k)"))),
        }
    }

    /// Checks that the shape, the ids and the room for `results` agree in size.
    #[inline(always)]
    pub(crate) fn check_count(
        &self,
        name: &'static str,
        results: usize,
    ) -> Result<(), PlacementError> {
        let count = match *self.shape {
            [len] => len,
            _ => self.shape.iter().fold(1, |count: usize, &len| count.saturating_mul(len)),
        };
        if count == self.count() && count == results && u32::try_from(count).is_ok() {
            return Ok(());
        }
        Err(self
            .misshapen(name, format!("(...) of under 2^32 ids, as many as its {results} results")))
    }

    /// Copies the ids to `out`, and checks each against the number of `experts`. The array is
    /// called `name` in errors.
    #[inline(always)]
    pub fn copy_checked(
        &self,
        name: &'static str,
        experts: usize,
        isa: Isa,
        out: &mut [i32],
    ) -> Result<(), PlacementError> {
        self.check_count(name, out.len())?;
        let last = i32::try_from(experts).map_or(i32::MAX, |experts| experts - 1);
        let in_range = if out.len() < VECTOR_THRESHOLD {
            self.ids.narrow(last, out)
        } else {
            with_simd!(isa, simd => narrow_many(simd, self.ids, last, out))
        };
        if in_range { Ok(()) } else { Err(self.first_bad_id(name, experts)) }
    }

    #[cold]
    fn first_bad_id(&self, name: &'static str, experts: usize) -> PlacementError {
        let is_bad = |&at: &usize| !(-1..experts as i128).contains(&self.ids.get(at));
        let mut rest = (0..self.count()).find(is_bad).unwrap_or_default();
        let value = self.ids.get(rest);
        let mut index = self.shape.to_vec();
        for len in index.iter_mut().rev() {
            (*len, rest) = (rest % *len, rest / *len);
        }
        PlacementError::ExpertId { name, index, value, experts }
    }

    #[cold]
    fn misshapen(&self, name: &'static str, expected: String) -> PlacementError {
        PlacementError::Shape { name, expected, got: self.shape.to_vec() }
    }
}
