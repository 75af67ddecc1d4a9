//! How values are stored: a tensor's encoding, and a checkpoint's quantisation format.

use crate::config::wire_enum;

/// An expert's parts start at multiples of this within a slot, which is enough for any dtype and
/// vector instruction.
pub(crate) const PART_ALIGNMENT: u64 = 64;

/// How a tensor's values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding {
    /// The file format's name for it, such as `BF16` or `Q4_K`.
    pub name: &'static str,
    /// The name, in numpy or `ml_dtypes`, of a view's items. Packed values are viewed as `uint8`.
    pub dtype: &'static str,
    /// The number of values in a block, which takes `block_bytes`. It is 1 for unpacked types.
    pub(crate) block_values: u64,
    pub(crate) block_bytes: u64,
}

impl Encoding {
    /// A ggml type that only a fork or a newer llama.cpp knows. It is treated as raw bytes.
    pub(crate) const UNKNOWN: Self = Self::plain("unknown", "uint8", 1);

    pub(crate) const fn plain(name: &'static str, dtype: &'static str, bytes: u64) -> Self {
        Self { name, dtype, block_values: 1, block_bytes: bytes }
    }

    pub(crate) const fn packed(name: &'static str, block_values: u64, block_bytes: u64) -> Self {
        Self { name, dtype: "uint8", block_values, block_bytes }
    }
}

wire_enum! {
    /// How the routed experts of a quantised safetensors checkpoint are stored.
    Quantization as "quantization" {
        /// The experts are not quantised; only other weights are.
        OtherWeightsOnly = "other_weights_only",
        /// FP8 with a scale for each block or row, and activations that are scaled on the fly.
        Fp8 = "fp8",
        /// FP8 with one scale for a tensor, or with fixed scales for activations.
        Fp8PerTensor = "fp8_per_tensor",
        /// FP8 with a power-of-two scale for every 32 values.
        Mxfp8 = "mxfp8",
        /// FP4 with a power-of-two scale for every 32 values.
        Mxfp4 = "mxfp4",
        /// FP4 with an FP8 scale for every 16 values.
        Nvfp4 = "nvfp4",
        /// Integers, as AWQ, GPTQ and compressed-tensors write them.
        Integer = "integer",
        /// Any format of bitsandbytes.
        Bitsandbytes = "bitsandbytes",
        /// Any format of MLX.
        Mlx = "mlx",
        /// None of these.
        Unknown = "unknown",
    }
}
