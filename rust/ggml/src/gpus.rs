//! The GPUs that llama.cpp has found, and their pinned host memory.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use moeplace_core::cache::Buffer;
use serde_json::{Value, json};

use crate::abi::{DEVICE_GPU, DEVICE_INTEGRATED_GPU, DeviceProperties, Handle};
use crate::api::ggml;

#[derive(Clone, Copy)]
pub struct Gpu {
    device: usize,
    /// Whether its memory is the host's.
    pub is_integrated: bool,
}

pub fn all() -> Vec<Gpu> {
    let api = &ggml().api;
    // SAFETY: each index is that of a device, and devices are never freed.
    unsafe {
        (0..(api.device_count)())
            .map(|at| (api.device)(at))
            .filter(|&device| {
                [DEVICE_GPU, DEVICE_INTEGRATED_GPU].contains(&(api.device_kind)(device))
            })
            .map(|device| Gpu::describe(device))
            .collect()
    }
}

/// A buffer of ggml's, which is freed with this.
struct Owned(usize);

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the buffer is this object's own.
        unsafe { (ggml().api.free_buffer)(std::ptr::with_exposed_provenance_mut(self.0)) }
    }
}

impl Gpu {
    /// # Safety
    /// It must be a device.
    pub unsafe fn describe(device: Handle) -> Self {
        // SAFETY: the caller vouches for it.
        let kind = unsafe { (ggml().api.device_kind)(device) };
        Self { device: device.expose_provenance(), is_integrated: kind == DEVICE_INTEGRATED_GPU }
    }

    pub fn handle(&self) -> Handle {
        std::ptr::with_exposed_provenance_mut(self.device)
    }

    /// Host memory that it uploads from without a copy, if it offers so much. It is in as few pieces
    /// as the driver allows: Vulkan's limit is often 4 GiB or less.
    pub fn pinned(self, bytes: usize) -> Option<Vec<Buffer>> {
        let counts = [1, 2, 4, 8, 16, 32];
        let (count, first) = counts
            .into_iter()
            .find_map(|count| Some((count, self.pinned_piece(bytes / count)?)))?;
        let others = (1..count).map(|_| self.pinned_piece(bytes / count));
        std::iter::once(Some(first)).chain(others).collect()
    }

    fn pinned_piece(self, bytes: usize) -> Option<Buffer> {
        let api = &ggml().api;
        // SAFETY: the calls are as ggml documents them. The memory is fresh pages, which only the
        // cache knows of, and which stay until `Owned` is dropped.
        unsafe {
            let kind =
                Some((api.host_buffer_type)(self.handle())).filter(|kind| !kind.is_null())?;
            let buffer = Some((api.allocate)(kind, bytes)).filter(|buffer| !buffer.is_null())?;
            let owner = Owned(buffer.expose_provenance());
            // A device that cannot pin so much returns ordinary memory.
            ((api.buffer_type)(buffer) == kind)
                .then(|| Buffer::from_raw((api.buffer_start)(buffer), bytes, owner))
        }
    }

    /// The fields of `moeplace.llama.devices.Gpu`.
    pub fn to_json(self) -> Value {
        // SAFETY: ggml clears the struct and fills it. Its strings are null or belong to the device.
        unsafe {
            let mut room = MaybeUninit::<DeviceProperties>::zeroed();
            (ggml().api.device_properties)(self.handle(), room.as_mut_ptr());
            let DeviceProperties { name, description, memory: [free, total], id, .. } =
                room.assume_init();
            let text = |text: *const c_char| {
                (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
            };
            json!({
                "name": text(name),
                "description": text(description),
                "address": text(id),
                "free_bytes": free,
                "total_bytes": total,
                "is_integrated": self.is_integrated,
            })
        }
    }
}
