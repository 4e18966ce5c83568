//! The GPUs, and how they are wired.

use pyo3::prelude::*;

use crate::failure::{Count, Outcome};

/// One GPU.
#[pyclass(frozen, get_all, module = "gpuferry")]
pub struct Gpu {
    /// CUDA's number for it, by which every call names it.
    ordinal: usize,
    /// Its model.
    name: String,
    /// As nvidia-smi prints it.
    uuid: String,
    /// Its PCI address.
    pci: String,
    /// How much memory it has.
    memory_bytes: u64,
    /// The NUMA node nearest to it, if that is known.
    numa_node: Option<u32>,
    /// The cores nearest to it.
    cpus: Vec<u32>,
}

#[pymethods]
impl Gpu {
    fn __repr__(&self) -> String {
        format!("<gpuferry.Gpu {}: {}>", self.ordinal, self.name)
    }
}

/// The GPUs, and how they are wired.
#[pyclass(frozen, module = "gpuferry")]
pub struct Topology(pub gpuferry::Topology);

impl Topology {
    fn checked(&self, gpu: Count) -> Outcome<usize> {
        Ok(self.0.gpu(gpu.0)?.ordinal())
    }
}

#[pymethods]
impl Topology {
    /// The visible GPUs, by ordinal.
    #[getter]
    fn gpus(&self) -> Vec<Gpu> {
        let describe = |gpu: &gpuferry::Gpu| Gpu {
            ordinal: gpu.ordinal(),
            name: gpu.name().into(),
            uuid: gpu.uuid().to_string(),
            pci: gpu.pci().to_string(),
            memory_bytes: gpu.memory_bytes(),
            numa_node: gpu.numa_node(),
            cpus: gpu.cpus().to_vec(),
        };
        self.0.gpus().iter().map(describe).collect()
    }

    /// Whether the machine is a simulated one.
    #[getter]
    fn is_simulated(&self) -> bool {
        self.0.is_simulated()
    }

    /// The link between two GPUs as nvidia-smi names it, such as "NV4" or "SYS". None if it is not known.
    fn link(&self, a: Count, b: Count) -> Outcome<Option<String>> {
        let link = self.0.link(self.checked(a)?, self.checked(b)?);
        Ok(link.map(|link| link.to_string()))
    }

    /// Whether the driver claims that `src` can reach the memory of `dst`.
    fn peer_access(&self, src: Count, dst: Count) -> Outcome<bool> {
        Ok(self.0.peer_access(self.checked(src)?, self.checked(dst)?))
    }

    fn __repr__(&self) -> String {
        format!("<gpuferry.Topology of {} GPUs>", self.0.gpus().len())
    }
}
