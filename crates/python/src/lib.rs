//! `gpuferry._native`: describes Python's arrays to the library, and keeps to the interpreter's rules.
//!
//! A call has two halves. With the GIL, `import` turns each argument into an `Array`. Without it,
//! `copies` or `collectives` puts those in a batch and queues that.

mod array;
mod batch;
mod blocking;
mod buffer;
mod collectives;
mod consumers;
mod copies;
mod dlpack;
mod dtype;
mod failure;
mod ferry;
mod group;
mod group_buffers;
mod held;
mod import;
mod instance;
mod interpreter;
mod layout;
mod nccl;
mod plan;
mod process;
mod receipt;
mod shared_group;
mod simulator;
mod streams;
mod topology;
mod torch_allocator;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<buffer::Buffer>()?;
    module.add_class::<ferry::Ferry>()?;
    module.add_class::<group::Group>()?;
    module.add_class::<plan::Plan>()?;
    module.add_class::<receipt::Receipt>()?;
    module.add_class::<receipt::Wakeups>()?;
    module.add_class::<simulator::Simulator>()?;
    module.add_class::<topology::Gpu>()?;
    module.add_class::<topology::Topology>()?;
    module.add_function(wrap_pyfunction!(simulator::presets, module)?)?;
    module.add_function(wrap_pyfunction!(nccl::exec_with_nccl, module)?)?;
    let before_exit = wrap_pyfunction!(held::before_exit, module)?;
    module
        .py()
        .import("atexit")?
        .call_method1("register", (before_exit,))?;
    Ok(())
}
