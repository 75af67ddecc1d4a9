//! How many of a prompt's tokens llama.cpp computes at once: its `--ubatch-size`.
//!
//! Each batch reads nearly all experts that are not in memory, so a larger one reads the disk less
//! often. Its buffers take memory that would otherwise hold experts.

use crate::model::Widths;
use crate::planner::{Job, Tier};

/// `llama-server`'s default. The engine's overhead covers its buffers.
pub(super) const DEFAULT_TOKENS: u64 = 512;
/// From here on, a batch takes longer to compute than to read.
const MAX_TOKENS: u64 = 8192;
/// The buffers take at most one part in this many of the room for experts. Experts on a GPU only
/// save time, while those in host memory save reads.
pub(super) const HOST_SHARE: u64 = 8;
pub(super) const DEVICE_SHARE: u64 = 2;

/// What a batch of `tokens` needs on a `tier`, beyond what the default one does.
pub(super) fn buffer_bytes(job: &Job<'_>, tokens: u64, tier: Tier) -> u64 {
    let Some(Widths { hidden, expert, vocabulary }) = job.profile.widths else { return 0 };
    let [hidden, expert, vocabulary] = [hidden, expert, vocabulary].map(u64::from);
    // Gate, up and their product, and the experts' results, beside a few copies of the hidden state.
    let experts = job.profile.top_k as u64 * (3 * expert + hidden);
    let activations = 4 * (experts + 4 * hidden);
    // The attention mask is made in float32, and converted to float16.
    let mask = job.context_tokens.saturating_mul(6);
    let windows = job.profile.kv_layers.iter().filter(|layer| layer.window.is_some());
    let windows: u64 = windows.map(|layer| layer.token_bytes).sum();
    let token_bytes = match (tier, job.budgets.compute_tier()) {
        (Tier::Device, Tier::Host) => 0,
        (Tier::Host, Tier::Device) => 8 * hidden,
        (Tier::Host, Tier::Host) => activations + windows,
        // Some builds reserve logits for every token. In host memory those pages are never touched.
        (Tier::Device, Tier::Device) => activations.max(4 * vocabulary) + windows,
    };
    let mask = if token_bytes > 0 { mask } else { 0 };
    token_bytes.saturating_add(mask).saturating_mul(tokens.saturating_sub(DEFAULT_TOKENS))
}

/// The largest batch whose buffers stay within the bytes that are `allowed` on the device and on the
/// host, or 0 to keep the default. In unified memory, the host's allowance is for both.
pub(super) fn largest(job: &Job<'_>, allowed: [u64; 2]) -> u64 {
    let fits = |&tokens: &u64| {
        let [device, host] = [Tier::Device, Tier::Host].map(|tier| buffer_bytes(job, tokens, tier));
        if job.budgets.has_two_tiers() {
            device <= allowed[0] && host <= allowed[1]
        } else {
            device.saturating_add(host) <= allowed[1]
        }
    };
    let halves = std::iter::successors(Some(MAX_TOKENS), |tokens| Some(tokens / 2));
    let sizes = halves.map(|tokens| tokens.min(job.context_tokens));
    let found = sizes.take_while(|&tokens| tokens > DEFAULT_TOKENS).find(fits);
    found.filter(|_| job.profile.widths.is_some()).unwrap_or(0)
}
