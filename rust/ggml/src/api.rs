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
    tensor_bytes = c"ggml_nbytes": fn(*const Tensor) -> usize;
    op_name = c"ggml_op_name": fn(c_int) -> *const c_char;
    mul_mat_id = c"ggml_mul_mat_id": fn(Handle, *mut Tensor, *mut Tensor, *mut Tensor) -> *mut Tensor;
    new_graph = c"ggml_new_graph_custom": fn(Handle, usize, bool) -> Handle;
    expand_graph = c"ggml_build_forward_expand": fn(Handle, *mut Tensor);
    nodes = c"ggml_graph_nodes": fn(Handle) -> *mut *mut Tensor;
    new_plan = c"ggml_backend_graph_plan_create": fn(Handle, Handle) -> Handle;
    compute_plan = c"ggml_backend_graph_plan_compute": fn(Handle, Handle) -> c_int;
    free_plan = c"ggml_backend_graph_plan_free": fn(Handle, Handle);
    register = c"ggml_backend_register": fn(Handle);
    device_count = c"ggml_backend_dev_count": fn() -> usize;
    device = c"ggml_backend_dev_get": fn(usize) -> Handle;
    device_of_kind = c"ggml_backend_dev_by_type": fn(c_int) -> Handle;
    device_kind = c"ggml_backend_dev_type": fn(Handle) -> c_int;
    device_registry = c"ggml_backend_dev_backend_reg": fn(Handle) -> Handle;
    device_properties = c"ggml_backend_dev_get_props": fn(Handle, *mut DeviceProperties);
    device_supports = c"ggml_backend_dev_supports_op": fn(Handle, *const Tensor) -> bool;
    host_buffer_type = c"ggml_backend_dev_host_buffer_type": fn(Handle) -> Handle;
    cpu_buffer_type = c"ggml_backend_cpu_buffer_type": fn() -> Handle;
    cpu_buffer_over = c"ggml_backend_cpu_buffer_from_ptr": fn(*mut c_void, usize) -> Handle;
    allocate = c"ggml_backend_buft_alloc_buffer": fn(Handle, usize) -> Handle;
    alignment = c"ggml_backend_buft_get_alignment": fn(Handle) -> usize;
    buffer_type = c"ggml_backend_buffer_get_type": fn(Handle) -> Handle;
    buffer_start = c"ggml_backend_buffer_get_base": fn(Handle) -> *mut u8;
    buffer_usage = c"ggml_backend_buffer_get_usage": fn(Handle) -> c_int;
    free_buffer = c"ggml_backend_buffer_free": fn(Handle);
}

/// A ggml whose layouts have been checked.
pub struct Ggml {
    pub api: Api,
    /// Its value of `GGML_OP_MUL_MAT_ID`.
    pub mul_mat_id: c_int,
    cpu_device: usize,
}

static GGML: OnceLock<Ggml> = OnceLock::new();

impl Ggml {
    pub fn install(api: Api, mul_mat_id: c_int, cpu_device: Handle) {
        GGML.get_or_init(|| Self { api, mul_mat_id, cpu_device: cpu_device.expose_provenance() });
    }

    pub fn cpu_device(&self) -> Handle {
        std::ptr::with_exposed_provenance_mut(self.cpu_device)
    }
}

/// The loaded ggml. It is installed before ggml can call into the plug-in, so this never blocks.
pub fn ggml() -> &'static Ggml {
    GGML.wait()
}
