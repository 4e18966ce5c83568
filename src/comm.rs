//! Sends and receives gpuferry's buffers over a caller's own `cudarc::nccl::Comm`.

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::result::ctx;
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop};
use cudarc::nccl::result::{NcclError, NcclStatus};
use cudarc::nccl::{Comm, NcclType, group_end, group_start};

use crate::error::{Error, Result};
use crate::lifetime::Runtime;
use crate::memory::DeviceBuffer;
use crate::route::Route;

/// Sends and receives of [`DeviceBuffer`]s over cudarc's [`Comm`]s, launched as one NCCL group.
/// It needs the `cudarc-nccl` feature.
///
/// Each message runs on its `Comm`'s stream. It follows earlier uses of its buffer, and later
/// uses, the free included, follow it. The peer may be a plain `Comm::send` or `Comm::recv`.
///
/// ```no_run
/// use gpuferry::cudarc::{driver::CudaContext, nccl::Comm};
/// use gpuferry::{CommGroup, Ferry};
///
/// let streams = vec![CudaContext::new(0)?.new_stream()?, CudaContext::new(1)?.new_stream()?];
/// let comms = Comm::from_devices(streams).expect("NCCL starts");
/// let ferry = Ferry::new()?;
/// let (mut src, mut dst) = (ferry.alloc::<f32>(0, 3)?, ferry.alloc::<f32>(1, 3)?);
/// ferry.upload(&[1.0, 2.0, 3.0], &mut src)?;
///
/// // One thread drives both ranks, so both ends go in one group.
/// CommGroup::new().send(&comms[0], 1, &mut src).recv(&comms[1], 0, &mut dst).launch()?;
/// assert_eq!(ferry.to_vec(&dst)?, [1.0, 2.0, 3.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// NCCL's own rules apply, where a [`Group`](crate::Group) would check them for you:
///
/// - A send and its receive must have the same length and element type.
/// - Launching has no deadline, and may block until the peer takes part.
/// - Dropping a `Comm` aborts its messages that are still in flight.
/// - Do not launch inside an NCCL group of your own. NCCL would hold the messages back until that
///   group ends, and later uses of the buffers would not wait for them.
#[derive(Default)]
#[must_use = "nothing is sent or received until `launch`"]
pub struct CommGroup<'a> {
    messages: Vec<Message<'a>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Send,
    Recv,
}

struct Message<'a> {
    comm: &'a Comm,
    direction: Direction,
    peer: usize,
    buffer: &'a mut dyn Buffer,
}

impl<'a> CommGroup<'a> {
    /// A group with no messages.
    ///
    /// ```no_run
    /// # fn gather(comm: &gpuferry::cudarc::nccl::Comm, parts: &mut [gpuferry::DeviceBuffer<f32>]) -> gpuferry::Result<()> {
    /// let mut group = gpuferry::CommGroup::new();
    /// for (index, part) in parts.iter_mut().enumerate() {
    ///     group = group.recv(comm, index + 1, part);
    /// }
    /// group.launch()
    /// # }
    /// ```
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a send of `src` to rank `to` of `comm`. It does not change `src`.
    ///
    /// ```no_run
    /// # fn send(comm: &gpuferry::cudarc::nccl::Comm, mut activations: gpuferry::DeviceBuffer<f32>) -> gpuferry::Result<()> {
    /// gpuferry::CommGroup::new().send(comm, comm.rank() + 1, &mut activations).launch()?;
    /// drop(activations); // its memory is kept until the bytes have left
    /// # Ok(()) }
    /// ```
    pub fn send<T: Pod + NcclType>(
        mut self,
        comm: &'a Comm,
        to: usize,
        src: &'a mut DeviceBuffer<T>,
    ) -> Self {
        self.messages.push(Message {
            comm,
            direction: Direction::Send,
            peer: to,
            buffer: src,
        });
        self
    }

    /// Adds a receive into `dst` from rank `from` of `comm`.
    ///
    /// ```no_run
    /// # fn recv(ferry: &gpuferry::Ferry, comm: &gpuferry::cudarc::nccl::Comm) -> gpuferry::Result<()> {
    /// let mut activations = ferry.alloc::<f32>(comm.ordinal(), 4096)?;
    /// gpuferry::CommGroup::new().recv(comm, comm.rank() - 1, &mut activations).launch()?;
    /// let numbers = ferry.to_vec(&activations)?; // waits for the message
    /// # Ok(()) }
    /// ```
    pub fn recv<T: Pod + NcclType>(
        mut self,
        comm: &'a Comm,
        from: usize,
        dst: &'a mut DeviceBuffer<T>,
    ) -> Self {
        self.messages.push(Message {
            comm,
            direction: Direction::Recv,
            peer: from,
            buffer: dst,
        });
        self
    }

    /// Queues every message, and returns without waiting for the bytes to arrive.
    ///
    /// ```no_run
    /// # use gpuferry::{CommGroup, DeviceBuffer, Ferry, cudarc::nccl::Comm};
    /// # fn ring(ferry: &Ferry, comm: &Comm, mine: &mut DeviceBuffer<u8>, theirs: &mut DeviceBuffer<u8>) -> gpuferry::Result<()> {
    /// let size = comm.world_size();
    /// let (next, previous) = ((comm.rank() + 1) % size, (comm.rank() + size - 1) % size);
    /// CommGroup::new().send(comm, next, mine).recv(comm, previous, theirs).launch()?;
    /// ferry.record(&comm.stream())?.wait() // with the ferry's deadline
    /// # }
    /// ```
    ///
    /// # Errors
    /// With nothing sent: [`Error::Invalid`] for a rank that is out of range, a buffer that is not
    /// on its `Comm`'s GPU, or `NCCL_COMM_BLOCKING=0`; [`Error::LengthMismatch`] if a rank's send
    /// to itself differs from its receive; and as [`DeviceBuffer::use_on`]. After
    /// [`Error::Nccl`], what the receives' buffers hold is unspecified.
    pub fn launch(mut self) -> Result<()> {
        if self.messages.is_empty() {
            return Ok(());
        }
        self.validate()?;
        let mut addresses = Vec::new();
        for message in &mut self.messages {
            addresses.push(message.buffer.order_with(&message.comm.stream())?);
        }

        // NCCL switches devices, and does not switch back after a failure.
        let callers_context = ctx::get_current();
        let mut outcome = self.post_all(&addresses);
        if let Ok(context) = callers_context {
            // SAFETY: it is null, or was current on this thread a moment ago.
            _ = unsafe { ctx::set_current(context.unwrap_or(std::ptr::null_mut())) };
        }

        // Nothing reaches a stream before the group ends, so only now can later uses be put behind
        // the messages. A group that failed may have queued some of them.
        for message in &mut self.messages {
            let ordered = message.buffer.order_with(&message.comm.stream());
            outcome = outcome.and(ordered.map(drop));
        }
        outcome
    }

    fn validate(&self) -> Result<()> {
        if std::env::var("NCCL_COMM_BLOCKING").is_ok_and(|value| value.trim() == "0") {
            return Err(non_blocking());
        }
        for message in &self.messages {
            message.validate()?;
        }
        // A rank's message to itself is copied with the sender's length, whatever room there is.
        let to_self = || {
            self.messages
                .iter()
                .filter(|message| message.peer == message.comm.rank())
        };
        let mut receives: Vec<_> = to_self()
            .filter(|message| message.direction == Direction::Recv)
            .collect();
        for send in to_self().filter(|message| message.direction == Direction::Send) {
            if let Some(index) = receives
                .iter()
                .position(|recv| std::ptr::eq(recv.comm, send.comm))
            {
                let src_bytes = send.buffer.bytes();
                let dst_bytes = receives.remove(index).buffer.bytes();
                if src_bytes != dst_bytes {
                    return Err(Error::LengthMismatch {
                        src_bytes,
                        dst_bytes,
                    });
                }
            }
        }
        Ok(())
    }

    fn post_all(&self, addresses: &[u64]) -> Result<()> {
        // Between the launches on two GPUs, no thread of ours may allocate or free.
        let first = &self.messages[0];
        let runtime = first.buffer.runtime();
        let mut _launching = None;
        if self
            .messages
            .iter()
            .any(|message| message.buffer.gpu() != first.buffer.gpu())
        {
            let operation = "another thread's allocation, free or NCCL launch";
            let gate = runtime.driver.launch_gate().for_launch(runtime.timeout);
            _launching = Some(gate.ok_or(Error::timeout(
                Some(first.buffer.gpu()),
                operation,
                runtime.timeout,
            ))?);
        }
        group_start().map_err(|error| nccl_error(None, "starting a group", error))?;
        let mut posted = Ok(());
        for (message, &address) in self.messages.iter().zip(addresses) {
            posted = message.post(address);
            if posted.is_err() {
                break;
            }
        }
        // A group must be ended even after an error, or the thread's later calls would join it.
        let ended = group_end();
        posted?;
        match ended {
            Ok(NcclStatus::InProgress) => Err(non_blocking()),
            Ok(_) => Ok(()),
            Err(error) => Err(nccl_error(None, "launching a group", error)),
        }
    }
}

impl fmt::Debug for CommGroup<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CommGroup")
            .field("messages", &self.messages.len())
            .finish()
    }
}

impl Message<'_> {
    fn validate(&self) -> Result<()> {
        let (size, ordinal) = (self.comm.world_size(), self.comm.ordinal());
        let reason = if self.peer >= size {
            format!(
                "there is no rank {} in a Comm of {size}; ranks count from 0",
                self.peer
            )
        } else if self.buffer.gpu() != ordinal {
            format!(
                "the buffer is on GPU {} and its Comm on GPU {ordinal}; copy it to GPU {ordinal} first",
                self.buffer.gpu()
            )
        } else {
            return Ok(());
        };
        Err(Error::Invalid { reason })
    }

    fn post(&self, address: u64) -> Result<()> {
        let operation = match self.direction {
            Direction::Send => "a send",
            Direction::Recv => "a receive",
        };
        self.buffer
            .post(self.comm, self.direction, self.peer as i32, address)
            .map_err(|error| nccl_error(Some(self.comm.ordinal()), operation, error))
    }
}

fn nccl_error(gpu: Option<usize>, operation: &'static str, error: NcclError) -> Error {
    Error::Nccl {
        gpu,
        operation,
        code: error.0 as i32,
        detail: String::new(),
        route: Some(Route::Nccl),
    }
}

/// cudarc hides the handle that would have to be polled to learn when such a group is queued.
fn non_blocking() -> Error {
    let reason = "buffers cannot be ordered with a non-blocking Comm; take NCCL_COMM_BLOCKING=0 out of the environment and nccl.conf";
    Error::Invalid {
        reason: reason.into(),
    }
}

/// A [`DeviceBuffer`] of any element type, since one group may mix them.
trait Buffer {
    fn gpu(&self) -> usize;
    fn bytes(&self) -> usize;
    fn runtime(&self) -> &Runtime;
    /// Puts `stream` behind the buffer's earlier uses, and its later uses behind all that is on
    /// `stream` now. Returns its device pointer.
    fn order_with(&mut self, stream: &Arc<CudaStream>) -> Result<u64>;
    fn post(
        &self,
        comm: &Comm,
        direction: Direction,
        peer: i32,
        address: u64,
    ) -> Result<(), NcclError>;
}

impl<T: Pod + NcclType> Buffer for DeviceBuffer<T> {
    fn gpu(&self) -> usize {
        DeviceBuffer::gpu(self)
    }

    fn runtime(&self) -> &Runtime {
        &self
            .region()
            .allocation
            .expect("the buffer is ours")
            .runtime
    }

    fn bytes(&self) -> usize {
        self.len() * size_of::<T>()
    }

    fn order_with(&mut self, stream: &Arc<CudaStream>) -> Result<u64> {
        self.use_on(stream, |address| address)
    }

    fn post(
        &self,
        comm: &Comm,
        direction: Direction,
        peer: i32,
        address: u64,
    ) -> Result<(), NcclError> {
        let mut slice = UntrackedSlice {
            address,
            len: self.len(),
            stream: comm.stream(),
        };
        match direction {
            Direction::Send => comm.send::<_, T>(&slice, peer),
            Direction::Recv => comm.recv::<_, T>(&mut slice, peer).map(drop),
        }
    }
}

/// A device pointer in the form that `Comm` takes. cudarc records no events for it.
struct UntrackedSlice {
    address: u64,
    len: usize,
    stream: Arc<CudaStream>,
}

impl<T> DeviceSlice<T> for UntrackedSlice {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }
}

impl<T> DevicePtr<T> for UntrackedSlice {
    fn device_ptr<'a>(&'a self, _: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        (self.address, SyncOnDrop::Record(None))
    }
}

impl<T> DevicePtrMut<T> for UntrackedSlice {
    fn device_ptr_mut<'a>(&'a mut self, _: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        (self.address, SyncOnDrop::Record(None))
    }
}
