//! Plans for vLLM. It has no expert cache, and instead keeps the first layers' weights in host
//! memory.

use super::arguments::{budget_and_free, fraction, gibibytes, model_argument, revision};
use super::refusals::foreign_files;
use super::{Engine, offload};
use crate::config::WorkerType;
use crate::model::{KvLayer, ModelProfile, Quantization};
use crate::planner::headroom::Overhead;
use crate::planner::traffic::{Performance, Traffic};
use crate::planner::{
    Content, Flags, Hardware, Job, Layout, Misses, Plan, Reason, Request, Residency, Tier, Usage,
};
use crate::size::GIB;

/// vLLM rounds a KV cache block up to a multiple of some number of tokens. This is the largest that
/// it uses.
const BLOCK_TOKENS: u64 = 256;

pub(super) struct Vllm;

/// The most tokens in one step. vLLM's own default depends on the card and on its version.
fn batch_tokens(job: &Job<'_>) -> u64 {
    if job.request.hardware.has_large_device() { 8192 } else { 2048 }
}

impl Engine for Vllm {
    fn refusal(&self, profile: &ModelProfile, request: &Request) -> Option<String> {
        foreign_files(profile, request)
    }

    fn usable(&self, hardware: &Hardware) -> Hardware {
        hardware.clone()
    }

    fn overhead(&self, _: Tier, computes: bool) -> Overhead {
        if computes { Overhead::new(2 * GIB, 5) } else { Overhead::new(6 * GIB, 2) }
    }

    fn converted(&self, profile: &ModelProfile, _: &Hardware) -> Option<ModelProfile> {
        let is_padded =
            profile.is_of_type("gpt_oss") && profile.quantization == Some(Quantization::Mxfp4);
        is_padded.then(|| profile.with_experts_scaled(1.09))
    }

    fn can_draft(&self, _: &Request) -> bool {
        true
    }

    fn kv_bytes(&self, job: &Job<'_>, draft_tokens: usize) -> u64 {
        // vLLM groups layers that have the same kind of cache. All groups are padded to the same
        // number of layers, and share one pool of equal blocks.
        let mut kinds: Vec<(KvLayer, u64)> = Vec::new();
        for layer in job.kv_layers(draft_tokens) {
            match kinds.iter_mut().find(|(kind, _)| *kind == layer) {
                Some((_, count)) => *count += 1,
                None => kinds.push((layer, 1)),
            }
        }
        let counts = || kinds.iter().map(|&(_, count)| count);
        let (fewest, most) = (counts().min().unwrap_or(1), counts().max().unwrap_or(1));
        let group = match job.is_recurrent() || kinds.iter().any(|(kind, _)| kind.window.is_some())
        {
            false => 1,
            true if 2 * most < 3 * fewest => most,
            true => fewest,
        };
        // vLLM lengthens an attention block until it is as large as a recurrent state.
        let largest = |size: fn(&KvLayer) -> u64| kinds.iter().map(|(kind, _)| size(kind)).max();
        let state = largest(|kind| kind.state_bytes).unwrap_or(0);
        let token = largest(|kind| kind.token_bytes).unwrap_or(0).max(1);
        let block = state.div_ceil(token).max(1).next_multiple_of(BLOCK_TOKENS);
        let requests = if job.is_recurrent() { job.recurrent_requests() } else { 0 };

        // One block is reserved, and each request's last block may be partly empty.
        let spare = block.saturating_mul(1 + requests);
        let tokens = job.context_tokens.saturating_add(draft_tokens as u64);
        let bytes = |&(kind, count): &(KvLayer, u64)| {
            // Two steps are in flight at once, and a window holds the tokens of both.
            let window = kind.window.map(|window| window.saturating_add(2 * batch_tokens(job)));
            let kept = window.unwrap_or(tokens).min(tokens).saturating_add(spare);
            let states = u64::from(kind.state_bytes > 0) * requests;
            let states = states.saturating_mul((draft_tokens as u64).saturating_add(3));
            let states = states.saturating_mul(block.saturating_mul(token));
            let layer = kind.token_bytes.saturating_mul(kept).saturating_add(states);
            layer.saturating_mul(count.next_multiple_of(group))
        };
        kinds.iter().map(bytes).fold(0, u64::saturating_add)
    }

    fn layouts(&self, job: &Job<'_>, base: Layout) -> Result<Vec<Layout>, &'static str> {
        if base.residency == Residency::DenseDiskStream {
            return Err("vllm has no disk tier");
        }
        Ok(vec![
            offload::minimal(self, job, base, true, 1),
            offload::minimal(self, job, base, false, 1),
        ])
    }

    fn usage(&self, job: &Job<'_>, layout: &Layout) -> Usage {
        let mut usage = Usage::of(job, layout, self.kv_bytes(job, layout.draft_tokens));
        usage.add(job.budgets.compute_tier(), Content::LookupTables, job.profile.lookup_bytes);
        // Kernels read what is offloaded straight from pinned memory, so nothing is staged.
        if let Some(offload) = layout.offload {
            offload::apply(&mut usage, job, offload);
        }
        usage
    }

    fn notes(&self, _: &Job<'_>, layout: &Layout) -> Vec<Reason> {
        offload::note(layout, "vllm has no expert cache").into_iter().collect()
    }

    fn settings(&self, job: &Job<'_>, _: &Layout) -> Flags {
        let mut flags = revision("--revision", job.request);
        flags.set("--max-num-batched-tokens", batch_tokens(job));
        if job.is_recurrent() {
            // vLLM refuses to start with more requests than the KV cache has blocks.
            flags.set("--max-num-seqs", job.recurrent_requests());
        }
        flags
    }

    fn flags(&self, plan: &Plan) -> Option<Flags> {
        let (mut flags, (budget, free)) = (Flags::default(), budget_and_free(plan));
        flags.set("--max-model-len", plan.request_tokens);
        // This flag is a fraction of the GPU's total memory, and the launch fails unless that much
        // is free.
        let total = plan.hardware.device_total_bytes.filter(|&total| total > 0).unwrap_or(free);
        flags.set("--gpu-memory-utilization", fraction(budget, total));
        if let bytes @ 1.. = plan.bytes_of(Content::KvCache) {
            flags.set("--kv-cache-memory-bytes", bytes);
        }
        if let Some(offload) = plan.layout.offload {
            // vLLM offloads tensors until it reaches this size, so rounding up would offload one
            // more.
            flags.set("--cpu-offload-gb", gibibytes(offload.bytes, f64::floor));
            if offload.experts_only {
                flags.set("--cpu-offload-params", "experts");
            }
        }
        if plan.worker != WorkerType::Regular {
            let role = if plan.worker == WorkerType::Prefill { "producer" } else { "consumer" };
            let transfer =
                format!(r#"{{"kv_connector": "NixlConnector", "kv_role": "kv_{role}"}}"#);
            flags.set("--kv-transfer-config", transfer);
        }
        if let tokens @ 1.. = plan.layout.draft_tokens {
            let drafting = format!(r#"{{"method": "mtp", "num_speculative_tokens": {tokens}}}"#);
            flags.set("--speculative-config", drafting);
        }
        Some(flags)
    }

    fn command(&self, plan: &Plan) -> Vec<String> {
        vec!["vllm".into(), "serve".into(), model_argument(plan)]
    }

    fn traffic(&self, plan: &Plan, profile: &ModelProfile, misses: Misses) -> Traffic {
        Traffic::with_copies(plan, profile, misses)
    }

    fn performance(&self, _: &Plan) -> Performance {
        Performance::GPU_SERVER
    }
}
