//! A stream of our own, which never lets the driver's queue fill.

use std::sync::Arc;
use std::time::Duration;

use super::{Context, Fence, Watches};
use crate::driver::{Binding, EventHandle, Patience, StreamHandle};
use crate::error::Result;

/// A call on a full stream blocks with no deadline. The driver holds about a thousand operations,
/// and waiting for the checkpoint before last keeps us to twice this many.
const BETWEEN_CHECKPOINTS: u32 = 384;

/// Past this many busy spares, brief work shares one of them.
const MOST_SPARES: usize = 8;

/// The part of a queue that outlives it.
#[derive(Clone, Copy)]
pub(super) struct Channel {
    stream: StreamHandle,
    pub checkpoint: EventHandle,
    since_checkpoint: u32,
    has_checkpoint: bool,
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
            None => Channel {
                stream: context.create_stream(binding)?,
                checkpoint: context
                    .call(binding, "creating an event", |driver| driver.create_event(false))?,
                since_checkpoint: 0,
                has_checkpoint: false,
            },
        };
        Ok(Self { context: context.clone(), channel })
    }

    pub fn stream(&self) -> StreamHandle {
        self.channel.stream
    }

    /// To be called before each copy, fill or launch. Blocks while the stream is nearly full.
    pub fn admit(&mut self, binding: &Binding, timeout: Duration) -> Result<StreamHandle> {
        let Channel { stream, checkpoint, since_checkpoint, has_checkpoint } = &mut self.channel;
        if *since_checkpoint == BETWEEN_CHECKPOINTS {
            const OPERATION: &str = "making room on a full stream";
            if *has_checkpoint
                && !self.context.call(binding, OPERATION, |driver| {
                    driver.event_has_passed(*checkpoint, Patience::Wait(timeout))
                })?
            {
                return Err(self.context.timed_out(OPERATION, timeout));
            }
            self.context.call(binding, OPERATION, |driver| driver.record(*checkpoint, *stream))?;
            (*since_checkpoint, *has_checkpoint) = (0, true);
        }
        *since_checkpoint += 1;
        Ok(*stream)
    }

    pub fn fence(&self, binding: &Binding, watches: Watches) -> Result<Fence> {
        Fence::record(binding, &self.context, self.stream(), true, watches)
    }

    pub fn follow(&self, binding: &Binding, fence: &Fence) -> Result<()> {
        fence.order_before_ours(binding, &self.context, self.stream())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.context.spare_channels.lock().push(self.channel);
    }
}
