//! How values are stored.

/// Parts start at multiples of this within a slot: enough for any dtype and vector instruction.
pub(crate) const PART_ALIGNMENT: u64 = 64;

/// How a tensor's values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding {
    /// The file format's name for it, such as `BF16` or `Q4_K`.
    pub name: &'static str,
    /// The name, in numpy or `ml_dtypes`, of a view's items. Packed values are viewed as `uint8`.
    pub dtype: &'static str,
    /// This many values take `block_bytes`.
    pub(crate) block_values: u64,
    pub(crate) block_bytes: u64,
}

impl Encoding {
    pub(crate) const fn plain(name: &'static str, dtype: &'static str, bytes: u64) -> Self {
        Self { name, dtype, block_values: 1, block_bytes: bytes }
    }

    pub(crate) const fn packed(name: &'static str, block_values: u64, block_bytes: u64) -> Self {
        Self { name, dtype: "uint8", block_values, block_bytes }
    }
}
