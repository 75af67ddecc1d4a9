//! ggml's public functions, found in the program that has loaded the plug-in.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use crate::abi::{ContextSettings, DeviceProperties, Handle, Tensor};

/// Where to look for symbols: a handle from `dlopen`, or null for the whole program.
#[derive(Clone, Copy)]
pub struct Library(usize);

impl Library {
    /// # Safety
    /// `handle` must be null, or come from `dlopen` and stay open.
    pub unsafe fn new(handle: Handle) -> Self {
        Self(handle.expose_provenance())
    }

    pub fn find(self, name: &CStr) -> Result<*mut c_void, String> {
        // SAFETY: the handle is valid, as `new` demands, and null is `RTLD_DEFAULT`.
        let address =
            unsafe { libc::dlsym(std::ptr::with_exposed_provenance_mut(self.0), name.as_ptr()) };
        (!address.is_null()).then_some(address).ok_or_else(|| {
            format!(
                "this llama.cpp does not export {}: use a build with shared libraries (BUILD_SHARED_LIBS=ON)",
                name.to_string_lossy()
            )
        })
    }
}

macro_rules! api {
    ($($field:ident = $name:literal: fn($($argument:ty),*) $(-> $result:ty)?;)+) => {
        pub struct Api {
            $(pub $field: unsafe extern "C" fn($($argument),*) $(-> $result)?,)+
        }

        impl Api {
            pub fn find(library: Library) -> Result<Self, String> {
                // SAFETY: each symbol is a function of ggml's public headers, with that signature.
                Ok(unsafe { Self { $($field: std::mem::transmute::<
                    *mut c_void,
                    unsafe extern "C" fn($($argument),*) $(-> $result)?,
                >(library.find($name)?),)+ } })
            }
        }
    };
}

api! {
    new_context = c"ggml_init": fn(ContextSettings) -> Handle;
    free_context = c"ggml_free": fn(Handle);
    new_tensor = c"ggml_new_tensor_3d": fn(Handle, c_int, i64, i64, i64) -> *mut Tensor;
    set_name = c"ggml_set_name": fn(*mut Tensor, *const c_char) -> *mut Tensor;
    tensor_data = c"ggml_get_data": fn(*const Tensor) -> *mut u8;
    tensor_overhead = c"ggml_tensor_overhead": fn() -> usize;
    op_name = c"ggml_op_name": fn(c_int) -> *const c_char;
    mul_mat_id = c"ggml_mul_mat_id": fn(Handle, *mut Tensor, *mut Tensor, *mut Tensor) -> *mut Tensor;
    add_id = c"ggml_add_id": fn(Handle, *mut Tensor, *mut Tensor, *mut Tensor) -> *mut Tensor;
    swiglu = c"ggml_swiglu_split": fn(Handle, *mut Tensor, *mut Tensor) -> *mut Tensor;
    graph_overhead = c"ggml_graph_overhead_custom": fn(usize, bool) -> usize;
    new_graph = c"ggml_new_graph_custom": fn(Handle, usize, bool) -> Handle;
    expand_graph = c"ggml_build_forward_expand": fn(Handle, *mut Tensor);
    clear_graph = c"ggml_graph_clear": fn(Handle);
    add_node = c"ggml_graph_add_node": fn(Handle, *mut Tensor);
    node_count = c"ggml_graph_n_nodes": fn(Handle) -> c_int;
    node = c"ggml_graph_node": fn(Handle, c_int) -> *mut Tensor;
    register = c"ggml_backend_register": fn(Handle);
    device_of_kind = c"ggml_backend_dev_by_type": fn(c_int) -> Handle;
    device_registry = c"ggml_backend_dev_backend_reg": fn(Handle) -> Handle;
    device_properties = c"ggml_backend_dev_get_props": fn(Handle, *mut DeviceProperties);
    device_supports = c"ggml_backend_dev_supports_op": fn(Handle, *const Tensor) -> bool;
    registry_function = c"ggml_backend_reg_get_proc_address": fn(Handle, *const c_char) -> *mut c_void;
    new_backend = c"ggml_backend_dev_init": fn(Handle, *const c_char) -> Handle;
    free_backend = c"ggml_backend_free": fn(Handle);
    compute = c"ggml_backend_graph_compute": fn(Handle, Handle) -> c_int;
    cpu_buffer_type = c"ggml_backend_cpu_buffer_type": fn() -> Handle;
    cpu_buffer_over = c"ggml_backend_cpu_buffer_from_ptr": fn(*mut c_void, usize) -> Handle;
    allocate = c"ggml_backend_buft_alloc_buffer": fn(Handle, usize) -> Handle;
    alignment = c"ggml_backend_buft_get_alignment": fn(Handle) -> usize;
    is_host = c"ggml_backend_buft_is_host": fn(Handle) -> bool;
    buffer_type = c"ggml_backend_buffer_get_type": fn(Handle) -> Handle;
}

/// The enum values that the loaded ggml uses for an expert's operations.
#[derive(Clone, Copy)]
pub struct Ops {
    pub mul_mat_id: c_int,
    pub add_id: c_int,
    pub glu: c_int,
}

/// A ggml whose layouts have been checked.
pub struct Ggml {
    pub api: Api,
    pub ops: Ops,
    cpu_device: usize,
}

static GGML: OnceLock<Ggml> = OnceLock::new();

impl Ggml {
    pub fn install(api: Api, ops: Ops, cpu_device: Handle) {
        GGML.get_or_init(|| Self { api, ops, cpu_device: cpu_device.expose_provenance() });
    }

    pub fn cpu_device(&self) -> Handle {
        std::ptr::with_exposed_provenance_mut(self.cpu_device)
    }
}

/// The loaded ggml. It is installed before ggml can call into the plug-in, so this never blocks.
pub fn ggml() -> &'static Ggml {
    GGML.wait()
}
