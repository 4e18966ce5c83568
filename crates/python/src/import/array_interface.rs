//! Arrays with `__cuda_array_interface__`.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use super::Access;
use crate::array::{Array, Layout, Memory};
use crate::dtype::DType;
use crate::failure::{Failure, Outcome};
use crate::held::Held;
use crate::instance::Handle;
use crate::streams::checked_handle;

fn malformed(key: &Bound<PyString>) -> Failure {
    Failure::argument(format!(
        "its `__cuda_array_interface__` has no valid '{key}'; fix that property"
    ))
}

/// `None` if the key is missing, or its value is `None`.
fn optional<'py, T: FromPyObjectOwned<'py>>(
    interface: &Bound<'py, PyAny>,
    key: &Bound<'py, PyString>,
) -> Outcome<Option<T>> {
    let interface = interface.cast::<PyDict>().map_err(|_| malformed(key))?;
    match interface.get_item(key)? {
        Some(value) if !value.is_none() => value.extract().map(Some).map_err(|_| malformed(key)),
        _ => Ok(None),
    }
}

fn required<'py, T: FromPyObjectOwned<'py>>(
    interface: &Bound<'py, PyAny>,
    key: &Bound<'py, PyString>,
) -> Outcome<T> {
    optional(interface, key)?.ok_or_else(|| malformed(key))
}

/// The stream on which the producer uses the array, if it says.
pub fn stream_of(interface: &Bound<PyAny>) -> Outcome<Option<u64>> {
    let key = intern!(interface.py(), "stream");
    match optional(interface, key)? {
        // The protocol forbids 0, which could mean either default stream.
        Some(0) => Err(malformed(key)),
        stream => stream.map(checked_handle).transpose(),
    }
}

pub fn read(
    handle: &Handle,
    object: &Bound<PyAny>,
    interface: &Bound<PyAny>,
    access: Access,
) -> Outcome<Array> {
    let py = object.py();
    let (first, is_read_only): (u64, Bound<PyAny>) = required(interface, intern!(py, "data"))?;
    access.check(is_read_only.is_truthy()?)?;
    if optional::<Bound<PyAny>>(interface, intern!(py, "mask"))?.is_some() {
        return Err(Failure::argument(
            "it is masked; copy its data and its mask as two arrays",
        ));
    }
    let layout = Layout::new(
        DType::from_typestr(&required::<String>(interface, intern!(py, "typestr"))?)?,
        required(interface, intern!(py, "shape"))?,
        optional(interface, intern!(py, "strides"))?,
    )?;
    let address = layout.lowest_address(first)?;
    let stream = stream_of(interface)?;
    let owner = Held::of(object);
    let memory = match handle.ferry.gpu_of(address)? {
        Some(gpu) => {
            let stream = stream.unwrap_or_else(|| handle.stream_on(gpu));
            Memory::Device {
                gpu,
                address,
                stream,
                owner,
            }
        }
        // An empty array's pointer is null, and so names no GPU.
        None if layout.nbytes == 0 => Memory::Host {
            address,
            is_pinned: false,
            owner,
        },
        None => {
            return Err(Failure::argument(format!(
                "its pointer {address:#x} is not in the memory of any of this Ferry's GPUs; give host memory through the buffer protocol"
            )));
        }
    };
    Ok(Array { memory, layout })
}
