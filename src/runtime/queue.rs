//! A stream of our own, which never lets the driver's queue fill.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::{Context, Fence, Watches};
use crate::driver::{Binding, Driver, EventHandle, Patience, StreamHandle};
use crate::error::Result;

/// A call on a full stream blocks with no deadline. The driver holds about a thousand operations,
/// records and waits included, and waiting for the last checkpoint keeps us to twice this many.
const BETWEEN_CHECKPOINTS: u64 = 384;

/// Past this many busy spares, brief work shares one of them.
const MOST_SPARES: usize = 8;

/// The part of a queue that outlives it.
pub(super) struct Channel {
    pub stream: StreamHandle,
    pub checkpoint: EventHandle,
    /// How many operations have ever been queued, checkpoints left out.
    queued: AtomicU64,
}

impl Channel {
    pub fn new(binding: &Binding, context: &Context) -> Result<Self> {
        Ok(Self {
            stream: context.create_stream(binding)?,
            checkpoint: context
                .call(binding, "creating an event", |driver| driver.create_event(false))?,
            queued: AtomicU64::new(0),
        })
    }

    /// Counts `operations` that are about to be queued, and blocks while the stream is nearly full.
    pub fn admit(
        &self,
        binding: &Binding,
        context: &Context,
        operations: u64,
        timeout: Duration,
    ) -> Result<StreamHandle> {
        const OPERATION: &str = "making room on a full stream";
        let before = self.queued.fetch_add(operations, Ordering::Relaxed);
        if (before + operations) / BETWEEN_CHECKPOINTS == before / BETWEEN_CHECKPOINTS {
            return Ok(self.stream);
        }
        // An event that was never recorded counts as passed.
        let wait =
            |driver: &dyn Driver| driver.event_has_passed(self.checkpoint, Patience::Wait(timeout));
        let outcome = match context.call(binding, OPERATION, wait) {
            Ok(true) => context
                .call(binding, OPERATION, |driver| driver.record(self.checkpoint, self.stream)),
            Ok(false) => Err(context.timed_out(OPERATION, timeout)),
            Err(error) => Err(error),
        };
        if outcome.is_err() {
            self.queued.fetch_sub(operations, Ordering::Relaxed);
        }
        outcome.map(|()| self.stream)
    }
}

/// Dropping it leaves the stream, and its work, to the context.
pub(crate) struct Queue {
    pub context: Arc<Context>,
    channel: Channel,
}

impl Queue {
    /// A stream with nothing on it.
    pub fn idle(binding: &Binding, context: &Arc<Context>) -> Result<Self> {
        Self::take(binding, context, usize::MAX)
    }

    /// A stream for one operation, which under load may have others before it.
    pub fn brief(binding: &Binding, context: &Arc<Context>) -> Result<Self> {
        Self::take(binding, context, MOST_SPARES)
    }

    fn take(binding: &Binding, context: &Arc<Context>, most_spares: usize) -> Result<Self> {
        let mut spares = context.spare_channels.lock();
        let is_idle = |spare: &Channel| {
            context
                .call(binding, "", |driver| driver.stream_is_idle(spare.stream, Patience::Glance))
                .unwrap_or(false)
        };
        let reusable = spares
            .iter()
            .position(is_idle)
            .or((spares.len() >= most_spares).then(|| spares.len() - 1));
        let spare = reusable.map(|index| spares.remove(index));
        drop(spares);
        let channel = match spare {
            Some(channel) => channel,
            None => Channel::new(binding, context)?,
        };
        Ok(Self { context: context.clone(), channel })
    }

    pub fn stream(&self) -> StreamHandle {
        self.channel.stream
    }

    /// To be called before each copy, fill or launch. Blocks while the stream is nearly full.
    pub fn admit(&self, binding: &Binding, timeout: Duration) -> Result<StreamHandle> {
        self.channel.admit(binding, &self.context, 1, timeout)
    }

    pub fn fence(&self, binding: &Binding, watches: Watches) -> Result<Fence> {
        let stream = self.admit(binding, self.context.timeout)?;
        Fence::record(binding, &self.context, stream, true, watches)
    }

    pub fn follow(&self, binding: &Binding, fence: &Fence) -> Result<()> {
        if fence.is_ordered_before(self.stream()) {
            return Ok(());
        }
        let stream = self.admit(binding, self.context.timeout)?;
        fence.order_before_ours(binding, &self.context, stream)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let queued = AtomicU64::new(*self.channel.queued.get_mut());
        self.context.spare_channels.lock().push(Channel { queued, ..self.channel });
    }
}
