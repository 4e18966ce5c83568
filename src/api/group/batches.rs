//! Messages that a batch gathers or scatters: blocks, strided views, and many buffers at once.

use super::Group;
use super::messages::MessageCall;
use crate::api::{Batch, Ferry, Receipt, Transfer};
use crate::error::Result;
use crate::peers::Lane;

fn gather(ferry: &Ferry, batch: &mut Batch, gpu: usize) -> Result<Receipt> {
    ferry.prepare_message(batch, gpu)?;
    ferry.run_moves_of_message(batch)
}

fn send(call: &MessageCall, batch: &mut Batch) -> Result<(Receipt, usize)> {
    let gathering = gather(call.ferry, batch, call.member.mesh.gpu);
    send_gathered(call, batch, gathering)
}

fn send_gathered(
    call: &MessageCall,
    batch: &mut Batch,
    gathering: Result<Receipt>,
) -> Result<(Receipt, usize)> {
    let gathered = gathering.and_then(|receipt| receipt.wait());
    call.make(|borrower| Ok(vec![gathered.and_then(|()| batch.lend_message(borrower))?]))
}

fn recv(call: &MessageCall, batch: &mut Batch) -> Result<(Receipt, usize)> {
    let checked = call.ferry.prepare_message(batch, call.member.mesh.gpu);
    let (received, bytes) =
        call.make(|borrower| Ok(vec![checked.and_then(|()| batch.lend_message(borrower))?]))?;
    received.wait()?;
    // The message has been taken, so after a failure the same call would take the next one.
    let mut scattered = call.member.or_end(call.ferry.run_moves_of_message(batch))?;
    scattered.route = received.route;
    Ok((scattered, bytes))
}

impl Group {
    /// Makes the batch's moves, which fill [its message](Batch::add_to_message), and sends that to
    /// rank `to` as [`Group::send`] would.
    ///
    /// ```
    /// # let two_ranks = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/two_ranks.rs"));
    /// # two_ranks(|ferry, group| Ok(assert_eq!(ferry.to_vec(&group.recv_new::<u32>(0)?)?, [2, 4])), |ferry, group| {
    /// let mut batch = gpuferry::Batch::new();
    /// let (matrix, column) = (batch.source(ferry.alloc_from::<u32>(0, &[1, 2, 3, 4])?), batch.add_to_message(2)?);
    /// batch.copy_strided(matrix, column, &gpuferry::StridedMap::new(&[2])?.source(1, &[2])?)?;
    /// group.send_batch(1, &mut batch)?;
    /// # Ok(()) });
    /// ```
    ///
    /// # Errors
    /// As [`Group::send`] and [`Ferry::run_batch`](crate::Ferry::run_batch).
    pub fn send_batch(&mut self, to: usize, batch: &mut Batch) -> Result<Receipt> {
        self.call_now(&[(to, Lane::Send)], |call| send(call, batch))
    }

    /// Receives [the batch's message](Batch::add_to_message) from rank `from` as [`Group::recv`] would,
    /// and once it has arrived queues the batch's moves.
    ///
    /// ```
    /// # let two_ranks = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/two_ranks.rs"));
    /// # two_ranks(|ferry, group| group.send(0, &ferry.alloc_from(1, &[5_u32, 6, 7])?)?.wait(), |ferry, group| {
    /// let mut batch = gpuferry::Batch::new();
    /// let (blocks, pool) = (batch.add_to_message::<u32>(3)?, batch.destination(ferry.alloc(0, 4)?));
    /// batch.copy_blocks(blocks, pool, &gpuferry::BlockMap::new(1, [(0, 3), (1, 0), (2, 1)])?)?;
    /// group.recv_batch(1, &mut batch)?; // rank 1 sends 5, 6 and 7
    /// assert_eq!(ferry.to_vec(batch.get(pool)?)?, [6, 7, 0, 5]);
    /// # Ok(()) });
    /// ```
    ///
    /// # Errors
    /// As [`Group::send_batch`]. If the moves cannot be queued once the message is here, the group ends.
    pub fn recv_batch(&mut self, from: usize, batch: &mut Batch) -> Result<Receipt> {
        self.call_now(&[(from, Lane::Recv)], |call| recv(call, batch))
    }

    /// [`Group::send_batch`] in the manner of [`Group::start_send`]. If a graph of yours uses the batch's buffers, the moves are queued at once.
    pub fn start_send_batch(
        &mut self,
        to: usize,
        mut batch: Batch<'static>,
    ) -> Transfer<Batch<'static>> {
        let gathering = self.prepare_for_launches(|_| {
            let is_shared = !self.ferry.memory_in_graphs(&mut batch).is_empty();
            is_shared
                .then(|| gather(&self.ferry, &mut batch, self.gpu()))
                .transpose()
        });
        let lending = (Batch::lend_buffers as _, false);
        let make = |call: &MessageCall, batch: &mut Batch| match gathering.transpose() {
            Some(gathering) => call.without_streams(|call| send_gathered(call, batch, gathering)),
            None => send(call, batch),
        };
        self.start_call((to, Lane::Send), batch, lending, None, make)
    }

    /// [`Group::recv_batch`] in the manner of [`Group::start_recv`]. Only the bytes that its moves touch are kept from launches,
    /// so a graph may go on using the other blocks of a pool.
    pub fn start_recv_batch(
        &mut self,
        from: usize,
        mut batch: Batch<'static>,
    ) -> Transfer<Batch<'static>> {
        let reserved =
            self.prepare_for_launches(|_| self.ferry.reserve_for_message(&mut batch, self.gpu()));
        let lending = (Batch::lend_buffers as _, false);
        self.start_reserved(from, batch, lending, reserved, recv)
    }
}
