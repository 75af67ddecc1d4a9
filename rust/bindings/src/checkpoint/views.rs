//! Wraps the core's views of mapped files as numpy arrays.

use std::sync::Arc;

use moeplace_core::checkpoint::View;
use moeplace_core::model::Encoding;
use numpy::{PyArrayDescr, PyUntypedArray};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use crate::arrays::{self, MappedFile};

/// The dtype of an encoding's views. `ml_dtypes` is imported only for those that numpy lacks.
pub fn dtype(py: Python<'_>, encoding: Encoding) -> PyResult<Bound<'_, PyArrayDescr>> {
    static KNOWN: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let (known, name) =
        (KNOWN.get_or_init(py, || PyDict::new(py).unbind()).bind(py), encoding.dtype);
    if let Some(dtype) = known.get_item(name)? {
        return Ok(dtype.cast_into()?);
    }
    let dtype = if name == "bfloat16" || name.starts_with("float8") {
        PyArrayDescr::new(py, py.import("ml_dtypes")?.getattr(name)?)?
    } else {
        PyArrayDescr::new(py, name)?
    };
    known.set_item(name, &dtype)?;
    Ok(dtype)
}

/// Builds the arrays of one call. Consecutive views nearly always have the same file and dtype, so
/// it reuses the last Python object for each.
pub struct Viewer<'py> {
    py: Python<'py>,
    file: Option<Bound<'py, MappedFile>>,
    dtype: Option<(Encoding, Bound<'py, PyArrayDescr>)>,
}

impl<'py> Viewer<'py> {
    pub fn new(py: Python<'py>) -> Self {
        Self { py, file: None, dtype: None }
    }

    pub fn array(&mut self, view: &View<'_>) -> PyResult<Bound<'py, PyUntypedArray>> {
        let file = match &mut self.file {
            Some(file) if Arc::ptr_eq(&file.get().0, &view.map) => file,
            other => other.insert(Bound::new(self.py, MappedFile(Arc::clone(&view.map)))?),
        };
        let (_, dtype) = match &mut self.dtype {
            Some(same) if same.0 == view.encoding => same,
            other => other.insert((view.encoding, dtype(self.py, view.encoding)?)),
        };
        arrays::view(file, view.start, dtype.clone(), view.shape)
    }

    pub fn by_name<'a>(
        &mut self,
        views: impl Iterator<Item = &'a View<'a>>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let arrays = PyDict::new(self.py);
        for view in views {
            arrays.set_item(view.name, self.array(view)?)?;
        }
        Ok(arrays)
    }
}
