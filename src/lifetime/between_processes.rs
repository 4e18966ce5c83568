//! Memory that other processes map too. Each has a mapping of its own, which keeps the memory alive,
//! so none has to outlive another.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use super::allocation::Allocation;
use super::charge::Charge;
use super::pinning::on_node;
use super::runtime::Runtime;
use crate::device::{Context, Device};
use crate::driver::shared_memory::SharedMemory;
use crate::driver::{ContextScope, Driver, PhysicalHandle, Status};
use crate::error::{Error, Result};
use crate::plan::request::{End, Memory};

/// Reserved device addresses, and what is mapped there.
struct DeviceMapping {
    context: Arc<Context>,
    address: u64,
    bytes: usize,
    is_mapped: bool,
}

impl Drop for DeviceMapping {
    fn drop(&mut self) {
        let scope = ContextScope::new(&*self.context.driver);
        _ = self
            .context
            .blocking_call(&scope, "unmapping memory", |driver| {
                if self.is_mapped {
                    driver.unmap(self.address, self.bytes)?;
                }
                driver.free_addresses(self.address, self.bytes)
            });
    }
}

impl Allocation {
    /// Maps and pins shared host memory. Pages that nobody has touched yet are put on `node`.
    pub fn shared_on_host(
        runtime: &Arc<Runtime>,
        scope: &ContextScope,
        gpu: usize,
        file: BorrowedFd,
        bytes: usize,
        node: Option<u32>,
    ) -> Result<Self> {
        on_node(scope, node, |scope| {
            let memory = SharedMemory::map(file, bytes)
                .map_err(Error::of_system("mapping shared memory"))?;
            memory.populate(node);
            node.inspect(|&node| runtime.driver.host_places(memory.address(), node));
            Self::registered(runtime, scope, gpu, memory.address(), bytes, || {
                Box::new(memory)
            })
        })
    }

    /// New device memory, and the descriptor by which another process imports it. `bytes` is a
    /// multiple of [`MAPPING_GRANULARITY`](crate::driver::MAPPING_GRANULARITY).
    pub fn exported(
        runtime: &Arc<Runtime>,
        scope: &ContextScope,
        gpu: usize,
        bytes: usize,
    ) -> Result<(Self, OwnedFd)> {
        let device = runtime.device(gpu)?;
        let charge = runtime.charge(gpu, bytes)?;
        let memory = device.blocking_call(scope, "allocating memory to share", |driver| {
            driver.create_exportable(gpu, bytes)
        })?;
        let descriptor = device.call(scope, "exporting memory", |driver| driver.export(memory));
        Ok((
            Self::mapped(runtime, scope, device, memory, bytes, Some(charge))?,
            descriptor?,
        ))
    }

    /// Another process's device memory, on any GPU. Copies treat it as memory of `gpu`, which runs them.
    pub fn imported(
        runtime: &Arc<Runtime>,
        scope: &ContextScope,
        gpu: usize,
        descriptor: BorrowedFd,
        bytes: usize,
    ) -> Result<Self> {
        let device = runtime.device(gpu)?;
        let memory = device.blocking_call(scope, "importing memory", |driver| {
            driver.import(descriptor)
        })?;
        Self::mapped(runtime, scope, device, memory, bytes, None)
    }

    /// Releases the handle, since a mapping keeps its memory alive.
    fn mapped(
        runtime: &Arc<Runtime>,
        scope: &ContextScope,
        device: &Arc<Device>,
        memory: PhysicalHandle,
        bytes: usize,
        charge: Option<Charge>,
    ) -> Result<Self> {
        let mut mapping = None;
        let map = |driver: &dyn Driver| -> Status<u64> {
            let address = driver.reserve_addresses(bytes)?;
            let mapping = mapping.insert(DeviceMapping {
                context: device.context.clone(),
                address,
                bytes,
                is_mapped: false,
            });
            driver.map(address, bytes, memory)?;
            mapping.is_mapped = true;
            driver.grant_access(address, bytes, device.gpu)?;
            Ok(address)
        };
        let address = device.blocking_call(scope, "mapping device memory", map);
        _ = runtime.driver.release(memory);
        let end = End::Gpu(device.gpu, Memory::Other);
        Ok(Self::borrowed(runtime, device, address?, bytes, end)
            .keeping_alive(Box::new((mapping, charge))))
    }
}
