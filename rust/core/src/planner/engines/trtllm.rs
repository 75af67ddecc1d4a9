//! Plans for TensorRT-LLM, which has no offload: the whole model must fit on the GPU.

use super::Engine;
use super::arguments::{budget_and_free, fraction, model_argument, revision};
use super::refusals::foreign_files;
use crate::config::WorkerType;
use crate::model::ModelProfile;
use crate::planner::headroom::Overhead;
use crate::planner::job::KvAllocation;
use crate::planner::traffic::{Performance, Traffic};
use crate::planner::{
    Content, Flags, Hardware, Job, Layout, Misses, Plan, Reason, Request, Residency, Tier, Usage,
};
use crate::size::GIB;

pub(super) struct Trtllm;

impl Engine for Trtllm {
    fn refusal(&self, profile: &ModelProfile, request: &Request) -> Option<String> {
        let has_no_gpu = request.hardware.device_free_bytes == Some(0);
        let cause = "that engine needs a GPU, and this hardware has none";
        foreign_files(profile, request).or(has_no_gpu.then(|| cause.into()))
    }

    fn usable(&self, hardware: &Hardware) -> Hardware {
        hardware.clone()
    }

    fn overhead(&self, _: Tier, computes: bool) -> Overhead {
        if computes { Overhead::new(3 * GIB, 5) } else { Overhead::new(6 * GIB, 2) }
    }

    fn converted(&self, _: &ModelProfile, _: &Hardware) -> Option<ModelProfile> {
        None
    }

    fn can_draft(&self, _: &Request) -> bool {
        true
    }

    fn kv_bytes(&self, job: &Job<'_>, draft_tokens: usize) -> u64 {
        let states = job.recurrent_requests().saturating_add(2);
        job.kv_cache_bytes(draft_tokens, KvAllocation { spare_tokens: 256, windows: None, states })
    }

    fn layouts(&self, _: &Job<'_>, base: Layout) -> Result<Vec<Layout>, &'static str> {
        Err(match base.residency {
            Residency::DenseDiskStream => "trtllm has no disk tier",
            Residency::FullyResident | Residency::LayerwiseHost => "trtllm has no expert offload",
        })
    }

    fn usage(&self, job: &Job<'_>, layout: &Layout) -> Usage {
        let mut usage = Usage::of(job, layout, self.kv_bytes(job, layout.draft_tokens));
        usage.add(Tier::Device, Content::LookupTables, job.profile.lookup_bytes);
        usage
    }

    fn notes(&self, _: &Job<'_>, _: &Layout) -> Vec<Reason> {
        Vec::new()
    }

    fn settings(&self, job: &Job<'_>, _: &Layout) -> Flags {
        let mut flags = revision("--hf_revision", job.request);
        // Without it, a prompt of more than 8,192 tokens is refused.
        flags.switch("--enable_chunked_prefill");
        if job.is_recurrent() {
            // TensorRT-LLM allocates a recurrent state for each request of its largest batch.
            flags.set("--max_batch_size", job.recurrent_requests());
        }
        flags
    }

    fn flags(&self, plan: &Plan) -> Option<Flags> {
        let (mut flags, (budget, free)) = (Flags::default(), budget_and_free(plan));
        flags.set("--max_seq_len", plan.request_tokens);
        // This flag is the KV cache's fraction of the memory that is free after the weights are
        // loaded.
        let weights = plan.device_bytes.saturating_sub(plan.bytes_of(Content::KvCache));
        let spare = fraction(budget.saturating_sub(weights), free.saturating_sub(weights));
        flags.set("--free_gpu_memory_fraction", spare);
        if plan.worker != WorkerType::Regular {
            let role = if plan.worker == WorkerType::Prefill { "context" } else { "generation" };
            flags
                .set("--server_role", role)
                .set("--set", "cache_transceiver_config.backend=DEFAULT");
        }
        if let tokens @ 1.. = plan.layout.draft_tokens {
            flags.set("--set", "speculative_config.decoding_type=MTP");
            flags.set("--set", format_args!("speculative_config.max_draft_len={tokens}"));
        }
        Some(flags)
    }

    fn command(&self, plan: &Plan) -> Vec<String> {
        vec!["trtllm-serve".into(), model_argument(plan)]
    }

    fn traffic(&self, plan: &Plan, profile: &ModelProfile, misses: Misses) -> Traffic {
        Traffic::with_copies(plan, profile, misses)
    }

    fn performance(&self, _: &Plan) -> Performance {
        Performance::GPU_SERVER
    }
}
