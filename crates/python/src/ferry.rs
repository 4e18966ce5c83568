//! The `Ferry` class.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use gpuferry::{Priority, Profile, Ticket, Transport};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::array::Array;
use crate::buffer::{Allocation, Buffer};
use crate::collectives::{Call, Kind, Moving, Reducing};
use crate::copies::{self, Pair};
use crate::dtype::named_dtype;
use crate::failure::{Count, Failure, Outcome, duration};
use crate::group::Group;
use crate::import::{Access, import};
use crate::instance::{Handle, Instance};
use crate::interpreter::type_name;
use crate::plan::{End, Plan};
use crate::process::{Guarded, watch_for_forks};
use crate::receipt::Receipt;
use crate::simulator::{self, Simulator};
use crate::topology::Topology;
use crate::torch_allocator::with_room;
use crate::{blocking, streams};

type Object<'py> = Bound<'py, PyAny>;

/// Moves data between the GPUs of one machine. Threads may share it.
///
/// Without `machine` it opens the real GPUs. With a preset's name or a machine file's path it
/// simulates that machine, with these `faults`.
///
/// `timeout` is the seconds after which work is taken for hung. Bytes that cross between GPUs are compared by checksum, unless
/// `verify` is false; if it is true, every copy waits for that, and takes another route if it must. `disable` names routes and runners never to use. `pinned_limit` caps the bytes pinned for
/// staging, graphs and groups. `cpu_threads` lets so many threads add on the CPU. `grant_pool_access` lets peers
/// reach stream-ordered pools directly. `profile` is a file from `gpuferry tune`.
#[pyclass(frozen, weakref, module = "gpuferry")]
pub struct Ferry(Guarded<Arc<Handle>>);

impl Ferry {
    fn with(&self, ferry: gpuferry::Ferry, added_stream: Option<gpuferry::Stream>) -> Self {
        let streams = self.0.streams.iter().cloned().chain(added_stream).collect();
        Self(Guarded::new(Arc::new(Handle {
            ferry,
            streams,
            is_non_blocking: self.0.is_non_blocking,
            instance: self.0.instance.clone(),
        })))
    }

    /// A call with a host end waits for the GPU, and any other only queues.
    fn run<R: Send + 'static>(
        &self,
        py: Python,
        has_host_end: bool,
        call: impl FnOnce(&Handle) -> Outcome<R> + Send + 'static,
    ) -> Outcome<R> {
        if has_host_end {
            let handle = Arc::clone(&self.0);
            return blocking::wait_or_withdraw(py, move || call(&handle));
        }
        blocking::queue(py, || call(&self.0))
    }

    fn wait<R: Send + 'static>(
        &self,
        py: Python,
        call: impl FnOnce(&Handle) -> Outcome<R> + Send + 'static,
    ) -> Outcome<R> {
        let handle = Arc::clone(&self.0);
        blocking::wait(py, move || call(&handle))
    }

    fn pair(&self, src: &Object, dst: &Object) -> Outcome<Pair> {
        Pair::new(
            import(&self.0, src, Access::Read, || "the source".into())?,
            import(&self.0, dst, Access::Write, || "the destination".into())?,
        )
    }

    fn copy_pairs(&self, py: Python, pairs: Vec<Pair>) -> Outcome<Receipt> {
        let has_host_end = pairs.iter().any(Pair::has_host_end);
        let receipt = self.run(py, has_host_end, move |handle| copies::run(handle, &pairs))?;
        Ok(Receipt::new(&self.0.instance, receipt))
    }

    fn members(&self, objects: &[Object], access: Access, side: &str) -> Outcome<Vec<Array>> {
        let mut arrays = Vec::new();
        for (index, object) in objects.iter().enumerate() {
            arrays.push(import(&self.0, object, access, || {
                format!("{side} {index}")
            })?);
        }
        Ok(arrays)
    }

    fn collective(
        &self,
        py: Python,
        kind: Kind,
        inputs: Members,
        outputs: Option<Members>,
        dtype: Option<Object>,
    ) -> Outcome<Receipt> {
        let dtype = dtype.as_ref().map(named_dtype).transpose()?;
        let (inputs, outputs) = match outputs {
            Some(outputs) => (
                self.members(&inputs.0, Access::Read, "input")?,
                Some(self.members(&outputs.0, Access::Write, "output")?),
            ),
            None => (self.members(&inputs.0, Access::Write, "array")?, None),
        };
        let call = Call::new(&kind, dtype, inputs, outputs)?;
        let (receipt, route) = self.run(py, call.has_host_end(), move |handle| call.run(handle))?;
        Ok(Receipt::new(&self.0.instance, receipt).with_route(route))
    }
}

/// A list or a tuple. Any sequence would also take one array for its rows.
struct Members<'py>(Vec<Object<'py>>);

impl<'py> FromPyObject<'_, 'py> for Members<'py> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        if !object.is_instance_of::<PyList>() && !object.is_instance_of::<PyTuple>() {
            return Err(Failure::of_type(format!(
                "{} is not a list or a tuple; give one of those",
                type_name(&object)
            ))
            .into());
        }
        Ok(Self(object.extract()?))
    }
}

#[pymethods]
impl Ferry {
    #[new]
    #[pyo3(signature = (
        machine=None, *, faults=None, timeout=None, verify=None, disable=None, pinned_limit=None,
        cpu_threads=None, grant_pool_access=false, profile=None
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        py: Python,
        machine: Option<PathBuf>,
        faults: Option<Vec<String>>,
        timeout: Option<f64>,
        verify: Option<bool>,
        disable: Option<Vec<String>>,
        pinned_limit: Option<Count>,
        cpu_threads: Option<Count>,
        grant_pool_access: bool,
        profile: Option<PathBuf>,
    ) -> Outcome<Self> {
        let faults = faults.unwrap_or_default();
        if machine.is_none() && !faults.is_empty() {
            return Err(Failure::argument(
                "`faults` are for a simulated machine; give `machine` too",
            ));
        }
        let mut builder = gpuferry::Ferry::builder().grant_pool_access(grant_pool_access);
        if let Some(verify) = verify {
            builder = builder.verify(verify);
        }
        if let Some(timeout) = timeout {
            builder = builder.timeout(duration(timeout)?);
        }
        if let Some(Count(bytes)) = pinned_limit {
            builder = builder.pinned_limit(bytes);
        }
        if let Some(Count(threads)) = cpu_threads {
            builder = builder.cpu_threads(threads);
        }
        for name in disable.unwrap_or_default() {
            builder = match name.parse() {
                Ok(runner) => builder.disable_runner(runner),
                Err(_) => builder.disable(name.parse()?),
            };
        }
        watch_for_forks();
        let handle = blocking::wait(py, move || {
            if let Some(path) = profile {
                let file = File::open(path).map_err(|error| {
                    Failure::argument(format!("cannot open the profile: {error}; check its path"))
                })?;
                builder = builder.profile(Profile::read(file)?);
            }
            let simulator = machine
                .map(|machine| simulator::open(&machine, &faults))
                .transpose()?;
            if let Some(simulator) = &simulator {
                builder = builder.simulator(simulator);
            }
            let ferry = builder.build()?;
            Ok(Handle {
                instance: Instance::new(ferry.clone(), simulator),
                ferry,
                streams: Vec::new(),
                is_non_blocking: false,
            })
        })?;
        Ok(Self(Guarded::new(Arc::new(handle))))
    }

    /// The GPUs, and how they are wired.
    #[getter]
    fn topology(&self) -> Topology {
        Topology(self.0.ferry.topology().clone())
    }

    /// The simulated machine, or None on real GPUs.
    #[getter]
    fn simulator(&self) -> Option<Simulator> {
        Some(Simulator(Guarded::new(self.0.instance.simulator.clone()?)))
    }

    /// A handle whose copies all take this route, or raise `NoRouteError`.
    fn with_route(&self, route: &str) -> Outcome<Self> {
        Ok(self.with(self.0.ferry.with_route(route.parse()?), None))
    }

    /// A handle whose copies may also pass through these GPUs.
    fn with_via(&self, gpus: Vec<Count>) -> Outcome<Self> {
        Ok(self.with(self.0.ferry.with_via(gpus.iter().map(|gpu| gpu.0))?, None))
    }

    /// A handle whose copies are all "urgent" or all "bulk". By default, up to 1 MiB is urgent.
    fn with_priority(&self, priority: &str) -> Outcome<Self> {
        let priority = match priority {
            "urgent" => Priority::Urgent,
            "bulk" => Priority::Bulk,
            _ => {
                return Err(Failure::argument(
                    "this is not a priority; give \"urgent\" or \"bulk\"",
                ));
            }
        };
        Ok(self.with(self.0.ferry.with_priority(priority), None))
    }

    /// A handle whose copies come after the work on `stream`, and before its later work.
    ///
    /// The stream is an object with `__cuda_stream__`, `cuda_stream` or `ptr`, or a handle, and
    /// must not be closed while this is in use. Give `gpu` unless it is PyTorch's, CuPy's or
    /// cuda-core's. On that GPU it takes the default stream's place. Call it again to add more.
    #[pyo3(signature = (stream, gpu=None))]
    fn with_stream(&self, stream: &Object, gpu: Option<Count>) -> Outcome<Self> {
        let stream = streams::adopt(&self.0.ferry, stream, gpu)?;
        Ok(self.with(self.0.ferry.with_stream(&stream)?, Some(stream)))
    }

    /// A handle whose copies do not wait for a pinned end, for `gpuferry.torch.to`.
    fn _non_blocking(&self) -> Self {
        Self(Guarded::new(Arc::new(Handle {
            is_non_blocking: true,
            ..Handle::clone(&self.0)
        })))
    }

    /// `nbytes` zeroed bytes on `gpu`.
    fn alloc(&self, py: Python, gpu: Count, nbytes: Count) -> Outcome<Buffer> {
        self.wait(py, move |handle| {
            Allocation::new(&handle.instance, gpu.0, nbytes.0)
        })
        .map(Buffer)
    }

    /// Copies `src` to `dst` by the best route.
    ///
    /// Each is a `Buffer`, or has DLPack, the CUDA array interface or the buffer protocol, and may
    /// be strided. They have the same shape and dtype, or one is a row of as many bytes as the
    /// other holds. Both are kept alive until the copy is over.
    ///
    /// Between GPUs it returns once the copy is queued. With a host end, it returns once that end
    /// has been read or written.
    fn copy(&self, src: &Object, dst: &Object) -> Outcome<Receipt> {
        let py = src.py();
        if let (Ok(src), Ok(dst)) = (src.cast::<Buffer>(), dst.cast::<Buffer>()) {
            let (src, dst) = (&src.get().0, &dst.get().0);
            if copies::need_no_batch(src, dst) {
                let receipt = blocking::queue(py, || copies::between_buffers(&self.0, src, dst))?;
                return Ok(Receipt::new(&self.0.instance, receipt));
            }
        }
        self.copy_pairs(py, vec![self.pair(src, dst)?])
    }

    /// Copies each (source, destination) as `copy` does, as one batch.
    ///
    /// The copies run in any order, so none may write what another reads or writes.
    fn copy_many(&self, pairs: &Object) -> Outcome<Receipt> {
        let mut checked = Vec::new();
        for (index, pair) in pairs.try_iter()?.enumerate() {
            let outcome = match &pair?.extract::<Members>()?.0[..] {
                [src, dst] => self.pair(src, dst),
                other => Err(Failure::argument(format!(
                    "it has {} items; give a source and a destination",
                    other.len()
                ))),
            };
            checked.push(outcome.map_err(|failure| match failure {
                Failure::Argument(cause) => Failure::Argument(format!("pair {index}: {cause}")),
                other => other,
            })?);
        }
        self.copy_pairs(pairs.py(), checked)
    }

    /// Gives every member the inputs' "sum", "avg", "prod", "min" or "max", with the same bits.
    ///
    /// Like every collective, it takes one array on each of 1 to 16 GPUs, as a flat row of elements,
    /// and is in place without `out`. `dtype` says what buffers of bytes hold. float16, bfloat16,
    /// float32, float64, and integers of 8, 32 and 64 bits can be reduced.
    #[pyo3(signature = (inputs, out=None, *, op="sum", dtype=None))]
    fn all_reduce(
        &self,
        py: Python,
        inputs: Members,
        out: Option<Members>,
        op: &str,
        dtype: Option<Object>,
    ) -> Outcome<Receipt> {
        self.collective(py, Reducing::AllReduce.by(op)?, inputs, out, dtype)
    }

    /// As `all_reduce`, to the one array `out`.
    #[pyo3(signature = (inputs, out, *, op="sum", dtype=None))]
    fn reduce(
        &self,
        py: Python,
        inputs: Members,
        out: Object,
        op: &str,
        dtype: Option<Object>,
    ) -> Outcome<Receipt> {
        self.collective(
            py,
            Reducing::Reduce.by(op)?,
            inputs,
            Some(Members(vec![out])),
            dtype,
        )
    }

    /// Cuts the inputs' reduction among the outputs, by their lengths.
    ///
    /// In place, each member gets its own equal part, and the rest of its array stays as it is.
    #[pyo3(signature = (inputs, out=None, *, op="sum", dtype=None))]
    fn reduce_scatter(
        &self,
        py: Python,
        inputs: Members,
        out: Option<Members>,
        op: &str,
        dtype: Option<Object>,
    ) -> Outcome<Receipt> {
        self.collective(py, Reducing::ReduceScatter.by(op)?, inputs, out, dtype)
    }

    /// Gives every output all the inputs, end to end. The inputs may differ in length.
    ///
    /// In place, each member starts with its own equal part filled in.
    #[pyo3(signature = (inputs, out=None, *, dtype=None))]
    fn all_gather(
        &self,
        py: Python,
        inputs: Members,
        out: Option<Members>,
        dtype: Option<Object>,
    ) -> Outcome<Receipt> {
        self.collective(py, Kind::Moving(Moving::AllGather), inputs, out, dtype)
    }

    /// As `all_gather`, to the one array `out`.
    #[pyo3(signature = (inputs, out, *, dtype=None))]
    fn gather(
        &self,
        py: Python,
        inputs: Members,
        out: Object,
        dtype: Option<Object>,
    ) -> Outcome<Receipt> {
        self.collective(
            py,
            Kind::Moving(Moving::Gather),
            inputs,
            Some(Members(vec![out])),
            dtype,
        )
    }

    /// Cuts one array among the outputs, by their lengths.
    #[pyo3(signature = (src, out, *, dtype=None))]
    fn scatter(
        &self,
        py: Python,
        src: Object,
        out: Members,
        dtype: Option<Object>,
    ) -> Outcome<Receipt> {
        self.collective(
            py,
            Kind::Moving(Moving::Scatter),
            Members(vec![src]),
            Some(out),
            dtype,
        )
    }

    /// Cuts each input into parts, and gives output j part j of every input, end to end.
    ///
    /// The parts are equal, or `counts[i][j]` elements go from input i to output j.
    #[pyo3(signature = (inputs, out=None, *, counts=None, dtype=None))]
    fn all_to_all(
        &self,
        py: Python,
        inputs: Members,
        out: Option<Members>,
        counts: Option<Vec<Vec<Count>>>,
        dtype: Option<Object>,
    ) -> Outcome<Receipt> {
        self.collective(py, Kind::all_to_all(counts), inputs, out, dtype)
    }

    /// A ticket for a new group. Pass it to the other processes by any means that keeps it secret.
    fn ticket(&self, py: Python) -> Outcome<Vec<u8>> {
        self.wait(py, |handle| Ok(handle.ferry.ticket()?.to_bytes()))
    }

    /// Becomes rank `rank` of `size`, on `gpu`, and blocks until all have joined.
    fn join_group(
        &self,
        py: Python,
        ticket: &[u8],
        rank: Count,
        size: Count,
        gpu: Count,
    ) -> Outcome<Group> {
        let ticket = Ticket::from_bytes(ticket)?;
        let handle = Arc::clone(&self.0);
        let group = blocking::wait_or_withdraw(py, move || {
            Ok(handle.ferry.join_group(&ticket, rank.0, size.0, gpu.0)?)
        })?;
        Ok(Group::new(Arc::clone(&self.0), group))
    }

    /// A handle whose groups send to members on this host only by "shared-memory", "ipc" or "nccl".
    fn with_transport(&self, transport: &str) -> Outcome<Self> {
        let all = [Transport::SharedMemory, Transport::Ipc, Transport::Nccl];
        match all.into_iter().find(|each| each.name() == transport) {
            Some(transport) => Ok(self.with(self.0.ferry.with_transport(transport), None)),
            None => Err(Failure::argument(
                "this is not a transport; give \"shared-memory\", \"ipc\" or \"nccl\"",
            )),
        }
    }

    /// Says which route a copy would take. Each end is a GPU's ordinal, "host" or "pinned".
    fn plan(&self, py: Python, src: End, dst: End, nbytes: Count) -> Outcome<Plan> {
        self.wait(py, move |handle| {
            Ok(Plan(handle.ferry.plan(src.0, dst.0, nbytes.0)?))
        })
    }

    /// As `plan`, after the set-up and probes that the first such copy would block for.
    fn prepare(&self, py: Python, src: End, dst: End, nbytes: Count) -> Outcome<Plan> {
        self.wait(py, move |handle| {
            Ok(Plan(with_room(|| {
                handle.ferry.prepare(src.0, dst.0, nbytes.0)
            })?))
        })
    }

    /// Waits for every copy so far, and lets go of the arrays and the dropped buffers that they used.
    fn synchronize(&self, py: Python) -> Outcome<()> {
        self.wait(py, |handle| Ok(handle.ferry.synchronize()?))
    }

    fn __repr__(&self) -> String {
        let topology = self.0.ferry.topology();
        let kind = if topology.is_simulated() {
            "simulated "
        } else {
            ""
        };
        format!("<gpuferry.Ferry on {} {kind}GPUs>", topology.gpus().len())
    }
}
