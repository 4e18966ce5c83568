//! A member's sends and receives: agreeing on each with its peer, and giving it to its transport.

use std::cell::OnceCell;
use std::time::Duration;

use super::agreement::Asked;
use super::blame::is_corrupted;
use super::calls::{Call, CallContext};
use super::comparing::Comparing;
use super::header::{ElementTypes, Header};
use super::lane::{Lane, Message};
use super::member::Member;
use super::nccl_run::NcclRun;
use super::outbox::{OutboxLink, chunk_bytes, transport_over};
use crate::driver::SPIN;
use crate::engine::{Completion, Options};
use crate::error::Result;
use crate::executor::{BoundRing, Buffers, Channels, Job, RankBinding};
use crate::layout::{CONTIGUOUS_UNIT, refuse_overlap};
use crate::memory::{CallerStream, Region};
use crate::plan::request::Side;
use crate::program::{Chunking, Crossings, Pipeline, RankStages, capacity_of_each};
use crate::route::{Priority, Route};

/// What a message over a link runs.
struct OverLink<'a> {
    link: &'a OutboxLink,
    pipeline: Pipeline,
    stages: RankStages,
    crossings: Option<Crossings>,
    priority: Priority,
    job: Job<'a>,
}

impl OverLink<'_> {
    fn binding(&self) -> RankBinding<'_> {
        let OutboxLink {
            outbox,
            receivers,
            receiver,
            ..
        } = self.link;
        let (capacity, bytes) = (
            capacity_of_each(*receivers, 1, self.link.bytes),
            self.job.total_bytes(),
        );
        let chunk_bytes = chunk_bytes(self.link.transport(), bytes, capacity);
        RankBinding {
            pipeline: &self.pipeline,
            priority: self.priority,
            extents: Vec::new(),
            checksums: None,
            channels: Channels {
                rings: [BoundRing::Owned(outbox.clone())].into_iter().collect(),
                places: [(0, receiver * capacity)].into_iter().collect(),
                capacity,
            },
            chunking: Chunking::with_chunks(
                &self.pipeline,
                chunk_bytes,
                0..bytes,
                capacity,
                CONTIGUOUS_UNIT,
            ),
        }
    }
}

/// Of at most one send and one receive.
fn buffers_of<'a>(messages: &[&'a Message], streams: &'a [CallerStream]) -> Buffers<'a> {
    let region = |lane| Some(&messages.iter().find(|each| each.lane == lane)?.region);
    Buffers::new(
        region(Lane::Send),
        region(Lane::Recv).map_or(&[], std::slice::from_ref),
        streams,
    )
}

impl Member {
    fn is_to_itself(&self, calls: &[(usize, Lane)]) -> bool {
        matches!(*calls, [(to, _), (from, _)] if [to, from] == [self.mesh.rank; 2])
    }

    /// Refuses what this member can tell alone is wrong with its messages. There is a region for each call.
    pub fn check_messages(&self, calls: &[(usize, Lane)], regions: &[Region]) -> Result<()> {
        if let [src, dst] = regions {
            let ends = [
                src.as_whole_end(Side::Source),
                dst.as_whole_end(Side::Destination),
            ];
            refuse_overlap(
                2,
                |end| ends[end],
                |_, _| "the source and the destination".into(),
            )?;
        }
        regions
            .iter()
            .try_for_each(|region| self.check_on_our_gpu(region))?;
        (calls.iter().filter(|_| !self.is_to_itself(calls)))
            .try_for_each(|call| self.check_peer(call.0))
    }

    /// Refuses a message to this member itself whose ends differ.
    pub fn check_to_itself(&self, types: ElementTypes, src: &Region, dst: &Region) -> Result<()> {
        let sent = Header::of_message(Lane::Send, types, src.bytes);
        let received = Header::of_message(Lane::Recv, types, dst.bytes);
        sent.agrees_with(received, (self.mesh.rank, self.mesh.rank))
    }

    /// Moves a send, a receive, or a send and then a receive, each if its peer agrees on the length. Only
    /// what a rank sends itself may still be in flight when it returns. `calls` names the messages' ranks,
    /// which are told if the buffers could not be `lent`.
    pub fn exchange(
        &self,
        context: CallContext,
        calls: &[(usize, Lane)],
        lent: Result<Vec<Region>>,
    ) -> Result<(Route, Completion)> {
        let is_to_itself = self.is_to_itself(calls);
        let check = |regions: &[Region]| {
            self.check_messages(calls, regions)?;
            let sent = regions.first().filter(|_| calls[0].1 == Lane::Send);
            self.check_may_begin(&context.borrower.scope, sent)
        };
        let regions = lent
            .and_then(|regions| check(&regions).map(|()| regions))
            .inspect_err(|error| self.refuse_after(error, context.caller, calls.iter().copied()))?;
        let message = |(&(rank, lane), region)| Message { rank, lane, region };
        let messages: Vec<Message> = calls.iter().zip(regions).map(message).collect();
        let messages = Vec::from_iter(&messages);
        // A refusal of one message leaves the other whole.
        buffers_of(&messages, &[]).run_call(
            &context.borrower.has_written,
            || match messages[..] {
                [send, recv] if is_to_itself => self
                    .copy_to_itself(context, &send.region, &recv.region)
                    .map(Ok),
                _ => self.move_messages(context, &messages),
            },
        )?
    }

    fn copy_to_itself(
        &self,
        context: CallContext,
        src: &Region,
        dst: &Region,
    ) -> Result<(Route, Completion)> {
        self.check_to_itself(context.types, src, dst)?;
        if src.bytes == 0 {
            return Ok((Route::Local, Completion::Over));
        }
        let (scope, job) = (&context.borrower.scope, self.job(context, src, dst));
        let (route, fence) = self.mesh.engine.copy(scope, &Options::default(), &job)?;
        Ok((route, fence.into()))
    }

    /// `nothing` stands for the peer's buffer.
    fn over_link<'a>(
        &'a self,
        context: CallContext<'a>,
        Message { rank, lane, region }: &'a Message,
        link: &'a OutboxLink,
        nothing: &'a Region,
    ) -> OverLink<'a> {
        let ((from, src), (to, dst)) = match lane {
            Lane::Send => ((self.mesh.rank, region), (*rank, nothing)),
            _ => ((*rank, nothing), (self.mesh.rank, region)),
        };
        let priority = context.options.priority_for(region.bytes);
        let pipeline = Pipeline::compile(
            &link.kind.schedule(from, to, self.pcie_rate).into(),
            priority,
        );
        OverLink {
            link,
            stages: pipeline.stages_of(self.mesh.rank),
            crossings: Crossings::of(
                std::slice::from_ref(&pipeline),
                self.checking_of_a_checked_call(),
            ),
            pipeline,
            priority,
            job: self.job(context, src, dst),
        }
    }

    fn link_for(&self, message: &Message, falls_back: bool) -> Option<&OutboxLink> {
        let Message { rank, lane, region } = message;
        (self.mesh).link_for_message((*rank, *lane), region.bytes, falls_back)
    }

    /// Posts a message's header.
    fn ask<'a>(&self, context: CallContext, message: &Message) -> Call<'a> {
        let (bytes, falls_back) = (
            message.region.bytes,
            self.mesh.fallback.distrusts(message.rank),
        );
        let header = Header::of_message(message.lane, context.types, bytes)
            .asking_for(self.checking(), falls_back);
        let asked = Asked::post(&self.mesh.signals, message.rank, message.lane, header);
        let mut call = Call::new(asked.call, vec![asked]);
        if self.link_for(message, falls_back).is_none() {
            call.worth_waiting = SPIN + Duration::from_secs_f64(bytes as f64 / self.pcie_rate);
        }
        call
    }

    /// As far as the headers that have been swapped tell.
    fn route_of(&self, message: &Message, call: &Call) -> Route {
        transport_over(self.link_for(message, call.asked[0].either(Header::falls_back))).route()
    }

    /// The inner error is a peer's disagreement, on the call or on its checksum, after which the group goes on.
    fn move_messages(
        &self,
        context: CallContext,
        messages: &[&Message],
    ) -> Result<Result<(Route, Completion)>> {
        let (mesh, scope, nothing) = (&self.mesh, &context.borrower.scope, Region::pageable(0));
        // For each message, over its usual link and over the fallback.
        let programs = <[[OnceCell<OverLink>; 2]; 2]>::default();
        let mut outboxes = None;
        let mut calls = Vec::from_iter(messages.iter().map(|message| self.ask(context, message)));

        let (mut disagreement, mut queued) = (None, Vec::new());
        let queue_by_nccl = |indices: &[usize]| {
            let next = Vec::from_iter(indices.iter().map(|&index| messages[index]));
            if next.iter().any(|message| message.lane == Lane::Recv) {
                context.borrower.has_written.set(true);
            }
            let buffers = buffers_of(&next, &context.options.streams);
            (mesh.nccl().post(scope, buffers, next)).inspect(|fence| queued.push(fence.clone()))
        };
        let finished = mesh.finish_calls(
            context,
            &mut calls,
            |index, call| {
                let (message, asked) = (messages[index], &call.asked[0]);
                let (rank, bytes) = (message.rank, message.region.bytes);
                let (is_checked, falls_back) = (
                    asked.either(Header::checks),
                    asked.either(Header::falls_back),
                );
                if let Some(link) = call.bad_link() {
                    if mesh.distrust(link, Some(bytes))
                        && !falls_back
                        && asked.either(Header::repairs)
                    {
                        mesh.learn_from(&is_corrupted(link));
                        *call = self.ask(context, message);
                        call.is_a_repeat = true;
                    }
                    return Ok(());
                }
                let theirs = asked.theirs.expect("the peer has answered");
                match (
                    asked.ours.agrees_with(theirs, (mesh.rank, rank)),
                    self.link_for(message, falls_back),
                ) {
                    (Err(error), _) => _ = disagreement.get_or_insert(error),
                    _ if bytes == 0 => {}
                    (_, None) => {
                        call.by_nccl = Some(NcclRun::begin(mesh, call.id, vec![rank]));
                        let job = match (&message.region, call.id.lane) {
                            (src, Lane::Send) => self.job(context, src, &nothing),
                            (dst, _) => self.job(context, &nothing, dst),
                        };
                        call.comparing = is_checked
                            .then(|| Comparing::of_a_message((mesh, scope), call.id, rank, job));
                    }
                    (_, Some(link)) => {
                        let program = programs[index][usize::from(falls_back)]
                            .get_or_init(|| self.over_link(context, message, link, &nothing));
                        if call.id.lane == Lane::Send {
                            outboxes.get_or_insert_with(|| mesh.outboxes.read());
                            self.check_not_ended()?;
                        }
                        let (executor, place) =
                            (&mesh.engine.router.executor, (mesh.rank, mesh.gpu));
                        let mut binding = program.binding();
                        if let Some(crossings) = program.crossings.as_ref().filter(|_| is_checked) {
                            call.comparing = Comparing::of_a_schedule(
                                (mesh, scope),
                                call.id,
                                crossings,
                                &mut binding,
                            )?;
                        }
                        call.over_links = Some(executor.begin_rank(
                            scope,
                            &program.job,
                            binding,
                            &program.stages,
                            place,
                        )?);
                    }
                }
                Ok(())
            },
            queue_by_nccl,
        );
        let route = self.route_of(messages[messages.len() - 1], &calls[messages.len() - 1]);
        // Before the outboxes are let go, since a receiver may still be reading them.
        if let Err(ended) = self.or_end(finished.map_err(|error| error.on_route(Some(route)))) {
            let buffers = buffers_of(messages, &context.options.streams);
            _ = buffers.hold_streams_for_all(scope, &queued, mesh.engine.runtime().timeout);
            return Err(ended);
        }
        for (call, message) in calls.iter().zip(messages) {
            if let Some(link) = call.bad_link() {
                let written = Some(&message.region).filter(|_| message.lane == Lane::Recv);
                let route = self.route_of(message, call);
                disagreement = Some(self.spoil(context, link, written).on_route(Some(route)));
            }
        }
        Ok(disagreement.map_or(Ok((route, Completion::Over)), Err))
    }
}
