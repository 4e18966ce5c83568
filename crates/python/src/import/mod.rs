//! Turns a Python object into an [`Array`], by whichever protocol it has.

mod array_interface;
mod buffer_protocol;
mod capsules;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::array::Array;
use crate::buffer::Buffer;
use crate::failure::{Failure, Outcome};
use crate::instance::Handle;
use crate::process::check_not_forked;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

impl Access {
    fn check(self, is_read_only: bool) -> Outcome<()> {
        if self == Self::Write && is_read_only {
            return Err(Failure::argument(
                "it is read-only; give memory that can be written",
            ));
        }
        Ok(())
    }
}

/// Such as "an object of <class 'list'>", for errors.
pub fn type_name(object: &Bound<PyAny>) -> String {
    format!("an object of {}", object.get_type())
}

/// `role` says which argument it is, for errors.
pub fn import(
    handle: &Handle,
    object: &Bound<PyAny>,
    access: Access,
    role: impl Fn() -> String,
) -> Outcome<Array> {
    check_not_forked()?;
    by_any_protocol(handle, object, access).map_err(|failure| match failure {
        Failure::Argument(cause) => Failure::Argument(format!("cannot use {}: {cause}", role())),
        other => other,
    })
}

fn by_any_protocol(handle: &Handle, object: &Bound<PyAny>, access: Access) -> Outcome<Array> {
    let py = object.py();
    if let Ok(buffer) = object.cast::<Buffer>() {
        return Ok(Array::of(buffer.get().0.clone()));
    } else if is_a_torch_tensor(object)? {
        return capsules::from_torch(object, access);
    }

    // An object may have a protocol and still refuse it, as a GPU's array does the buffer protocol.
    let mut refusal = None;
    match buffer_protocol::view(object) {
        Some(Ok(view)) => return view.into_array(access),
        Some(Err(error)) => refusal = Some(error),
        None => {}
    }
    let interface = object
        .getattr_opt(intern!(py, "__cuda_array_interface__"))
        .unwrap_or_else(|error| {
            refusal = Some(error);
            None
        });
    let has_dlpack = object.hasattr(intern!(py, "__dlpack__"))?;
    if let Some(interface) = interface {
        // Only the array interface tells the producer's stream, which must then wait for the copy.
        if !has_dlpack || array_interface::stream_of(&interface)?.is_some() {
            return array_interface::read(handle, object, &interface, access);
        }
    }
    if has_dlpack {
        return capsules::from_producer(handle, object, access);
    }
    Err(match refusal {
        Some(error) => error.into(),
        None => Failure::of_type(format!(
            "{} is not an array; give a gpuferry buffer, or an object with DLPack, the CUDA array interface or the buffer protocol",
            type_name(object)
        )),
    })
}

/// It does not import PyTorch: a program that has a tensor has done that.
fn is_a_torch_tensor(object: &Bound<PyAny>) -> PyResult<bool> {
    let py = object.py();
    // SAFETY: the thread has the GIL, and the interpreter keeps `sys.modules`, a dictionary, alive.
    let modules = unsafe { Bound::from_borrowed_ptr(py, pyo3::ffi::PyImport_GetModuleDict()) };
    let Some(torch) = modules.cast::<PyDict>()?.get_item(intern!(py, "torch"))? else {
        return Ok(false);
    };
    match torch.getattr_opt(intern!(py, "Tensor"))? {
        Some(class) => object.is_instance(&class),
        None => Ok(false),
    }
}
