//! The registry, device, buffer type and back end that ggml sees.
//!
//! The back end takes no node of any graph. One that did could get only empty tensors, as in the last
//! layer of a batch that wants no logits. ggml then allocates no buffer for it, and aborts.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use crate::abi::word::{BufferType, backend, device, registry as entry};
use crate::abi::{DEVICE_ACCELERATOR, DeviceProperties, FAILED, Handle, Table, Tensor};
use crate::api::ggml;
use crate::faults::guarded;
use crate::{backends, loading};

const NAME: &CStr = c"moeplace";
const DESCRIPTION: &CStr = c"routed experts, from moeplace's cache";
static GUID: [u8; 16] = *b"moeplace.experts";

/// The tables that are handed to ggml, which only reads them.
static REGISTRY: OnceLock<Table> = OnceLock::new();
static BUFFER_TYPE: OnceLock<Table> = OnceLock::new();
/// The device that is registered. Its own buffer type makes llama.cpp offer it each weight.
static DEVICE: OnceLock<Table> = OnceLock::new();
/// The same device, as its back ends present it to the scheduler. It has the CPU's buffer type, so
/// that it gets no buffer of its own.
static COMPUTING_DEVICE: OnceLock<Table> = OnceLock::new();
/// It has no state, so all contexts share it.
static BACKEND: OnceLock<Table> = OnceLock::new();

fn handle(table: &'static OnceLock<Table>) -> Handle {
    std::ptr::from_ref(table.wait()).cast_mut().cast()
}

/// Builds a table from `index => pointer` pairs.
macro_rules! table {
    ($($position:expr => $pointer:expr,)+) => {{
        let mut table: Table = [0; _];
        $(
            #[allow(clippy::ptr_as_ptr, reason = "functions need the cast too")]
            let address = $pointer as *const ();
            table[$position] = address.expose_provenance();
        )+
        table
    }};
}

/// Builds the tables for back-end API `version`, and returns the registry.
pub fn describe(version: i32, layout: BufferType) -> Handle {
    REGISTRY.get_or_init(|| {
        let mut table = table! {
            entry::NAME => name,
            entry::DEVICE_COUNT => device_count,
            entry::DEVICE => only_device,
        };
        table[entry::VERSION] = version as usize;
        table
    });
    let device_with = |buffer_type: extern "C" fn(Handle) -> Handle| {
        table! {
            device::NAME => name,
            device::DESCRIPTION => description,
            device::MEMORY => memory,
            device::KIND => kind,
            device::PROPERTIES => properties,
            device::NEW_BACKEND => new_backend,
            device::BUFFER_TYPE => buffer_type,
            device::BUFFER_OVER => buffer_over,
            device::SUPPORTS_OP => supports_op,
            device::SUPPORTS_BUFFER_TYPE => supports_buffer_type,
            device::REGISTRY => handle(&REGISTRY),
        }
    };
    DEVICE.get_or_init(|| device_with(own_buffer_type));
    COMPUTING_DEVICE.get_or_init(|| device_with(cpu_buffer_type));
    BACKEND.get_or_init(|| {
        table! {
            backend::GUID => GUID.as_ptr(),
            backend::NAME => name,
            backend::FREE => free_backend,
            backend::COMPUTE => compute_graph,
            backend::DEVICE => handle(&COMPUTING_DEVICE),
        }
    });
    BUFFER_TYPE.get_or_init(|| {
        table! {
            layout.name => name,
            layout.allocate => allocate,
            layout.alignment => alignment,
            layout.is_host => is_host,
            layout.device => handle(&DEVICE),
        }
    });
    handle(&REGISTRY)
}

extern "C" fn name(_: Handle) -> *const c_char {
    NAME.as_ptr()
}

extern "C" fn description(_: Handle) -> *const c_char {
    DESCRIPTION.as_ptr()
}

extern "C" fn device_count(_: Handle) -> usize {
    1
}

extern "C" fn only_device(_: Handle, _: usize) -> Handle {
    handle(&DEVICE)
}

unsafe extern "C" fn memory(_: Handle, free: *mut usize, total: *mut usize) {
    // SAFETY: ggml passes room for both. Zeros say that the device has no memory of its own.
    unsafe { (*free, *total) = (0, 0) }
}

extern "C" fn kind(_: Handle) -> c_int {
    DEVICE_ACCELERATOR
}

unsafe extern "C" fn properties(_: Handle, out: *mut DeviceProperties) {
    let properties = DeviceProperties {
        name: NAME.as_ptr(),
        description: DESCRIPTION.as_ptr(),
        memory: [0; 2],
        kind: DEVICE_ACCELERATOR,
        id: null(),
        // Without the first and the fourth, llama.cpp would not pipeline several GPUs.
        capabilities: [true, false, true, true, true],
    };
    // SAFETY: ggml passes room for the struct, whose layout has been checked.
    unsafe { out.write(properties) }
}

extern "C" fn own_buffer_type(_: Handle) -> Handle {
    handle(&BUFFER_TYPE)
}

extern "C" fn cpu_buffer_type(_: Handle) -> Handle {
    // SAFETY: it takes nothing.
    unsafe { (ggml().api.cpu_buffer_type)() }
}

/// Creates an ordinary CPU buffer, so that operations which bypass the cache still find their
/// weights. llama.cpp asks for it once it has mapped all of a model's files.
unsafe extern "C" fn buffer_over(_: Handle, start: *mut c_void, len: usize, _: usize) -> Handle {
    if !guarded(false, loading::end_mapping) {
        return null_mut();
    }
    guarded((), backends::wrap_devices);
    // SAFETY: these are llama.cpp's arguments for the same call on the CPU.
    unsafe { (ggml().api.cpu_buffer_over)(start, len) }
}

extern "C" fn allocate(_: Handle, len: usize) -> Handle {
    if !guarded(false, loading::allows_copy) {
        return null_mut();
    }
    // SAFETY: it takes a buffer type and a number.
    unsafe { (ggml().api.allocate)(cpu_buffer_type(null_mut()), len) }
}

extern "C" fn alignment(_: Handle) -> usize {
    // SAFETY: it takes a buffer type.
    unsafe { (ggml().api.alignment)(cpu_buffer_type(null_mut())) }
}

extern "C" fn is_host(_: Handle) -> bool {
    true
}

extern "C" fn supports_buffer_type(_: Handle, buffer_type: Handle) -> bool {
    buffer_type == handle(&BUFFER_TYPE) || buffer_type == cpu_buffer_type(null_mut())
}

/// llama.cpp offers each weight to the device in a node of its own, which has no name.
unsafe extern "C" fn supports_op(_: Handle, node: *const Tensor) -> bool {
    let api = &ggml().api;
    // SAFETY: ggml passes a node, whose sources and their buffers are valid or null.
    guarded(false, || unsafe {
        let is_offered = |source: &&Tensor| {
            !source.buffer.is_null() && (api.buffer_type)(source.buffer) == handle(&BUFFER_TYPE)
        };
        let mut sources = (*node).sources.iter().filter_map(|source| source.as_ref());
        (*node).name().is_empty()
            && sources.find(is_offered).is_some_and(|weight| {
                let is_experts = (*node).op == ggml().mul_mat_id
                    && (api.device_supports)(ggml().cpu_device(), node);
                loading::offer(weight.name(), is_experts)
            })
    })
}

/// llama.cpp makes one for each context, after those of its GPUs.
extern "C" fn new_backend(_: Handle, _: *const c_char) -> Handle {
    if guarded(false, loading::begin_context) { handle(&BACKEND) } else { null_mut() }
}

extern "C" fn free_backend(_: Handle) {}

extern "C" fn compute_graph(_: Handle, _: Handle) -> c_int {
    FAILED
}
