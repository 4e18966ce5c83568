//! Plans, and the places that they go between.

use std::collections::BTreeMap;

use gpuferry::Place;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::failure::Count;

/// A GPU's ordinal, "host" or "pinned".
pub struct End(pub Place);

impl FromPyObject<'_, '_> for End {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match object.extract::<&str>() {
            Ok("host") => Ok(Self(Place::Pageable)),
            Ok("pinned") => Ok(Self(Place::Pinned)),
            Ok(_) => Err(PyValueError::new_err(
                "this is no end of a copy; give a GPU's ordinal, \"host\" or \"pinned\"",
            )),
            Err(_) => Ok(Self(Place::Gpu(object.extract::<Count>()?.0))),
        }
    }
}

/// The route that a copy would take, and why. Printing it says all of that.
#[pyclass(frozen, module = "gpuferry")]
pub struct Plan(pub gpuferry::Plan);

#[pymethods]
impl Plan {
    /// The route's name.
    #[getter]
    fn route(&self) -> &'static str {
        self.0.route().name()
    }

    /// Why it was chosen.
    #[getter]
    fn reason(&self) -> &str {
        self.0.reason()
    }

    /// How long the copy is expected to take.
    #[getter]
    fn predicted_seconds(&self) -> f64 {
        self.0.predicted_time().as_secs_f64()
    }

    /// The same as a rate, in GB/s.
    #[getter]
    fn predicted_gbs(&self) -> f64 {
        self.0.predicted_gbs()
    }

    /// Why each other route was turned down, by its name.
    #[getter]
    fn rejected(&self) -> BTreeMap<&'static str, &str> {
        self.0
            .rejected()
            .iter()
            .map(|each| (each.route().name(), each.reason()))
            .collect()
    }

    /// What is wrong with the machine, as far as this copy shows.
    #[getter]
    fn warnings(&self) -> Vec<String> {
        self.0.warnings().to_vec()
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(&self) -> String {
        format!("<gpuferry.Plan, route {}>", self.route())
    }
}
