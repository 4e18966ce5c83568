//! A member's part in a collective: agreeing on it with all the others, and running its program.

use std::sync::Arc;

use super::agreement::Asked;
use super::arguments::RankArguments;
use super::calls::{Call, CallContext};
use super::comparing::Comparing;
use super::header::{Header, Signature, check_one_collective};
use super::lane::Lane;
use super::member::Member;
use super::nccl_run::NcclRun;
use super::signals::CallId;
use crate::driver::kernel::MOST_INPUTS;
use crate::error::{Error, Result};
use crate::executor::{Extent, Job, Moves, Operands};
use crate::layout::Layout;
use crate::memory::Region;
use crate::plan::request::End;
use crate::plan::shape::Shape;
use crate::program::print_steps;
use crate::reduce::Operator;
use crate::route::{Priority, Route};

/// A collective that has been checked against every member's lengths. Its shape names ranks.
pub(crate) struct Agreed {
    pub shape: Shape,
    pub extents: Vec<Extent>,
    pub operator: Option<Operator>,
}

/// This member's input and output. In place they are the same, and one that it lacks is empty.
pub(crate) type Ends<'a> = [&'a Region<'a>; 2];

impl Agreed {
    /// `nothing` stands for the other ranks' buffers. `None` if there is nothing to do.
    fn operands<'a>(
        self,
        rank: usize,
        ends: Ends<'a>,
        nothing: &'a Region<'a>,
    ) -> Option<Operands<'a>> {
        let Self {
            shape,
            extents,
            operator,
        } = self;
        if extents.iter().all(|extent| extent.bytes == 0)
            || shape.outputs.is_empty()
            || (shape.is_in_place && shape.inputs.len() == 1)
        {
            return None;
        }
        let [inputs, outputs] =
            [(&shape.inputs, ends[0]), (&shape.outputs, ends[1])].map(|(members, own)| {
                let region = |member: &End| {
                    if member.gpu() == Some(rank) {
                        own
                    } else {
                        nothing
                    }
                };
                members.iter().map(region).collect()
            });
        Some(Operands {
            operator: operator.filter(|_| shape.reduces()),
            shape: Arc::new(shape),
            inputs,
            outputs,
            extents,
        })
    }
}

impl Member {
    /// `agree` is given every rank's arguments. All members get the same ones, so if it
    /// refuses them, it does so in every member. The others are also told if the buffers could not be `lent`.
    pub fn collective(
        &self,
        context: CallContext,
        signature: Signature,
        lent: Result<(Ends, RankArguments)>,
        agree: impl FnOnce(&[RankArguments]) -> Result<Agreed>,
    ) -> Result<Route> {
        let (mesh, scope) = (&self.mesh, &context.borrower.scope);
        if mesh.size > MOST_INPUTS {
            return Err(Error::invalid(format!(
                "a collective has up to {MOST_INPUTS} members, and this group has {}; make smaller groups",
                mesh.size
            )));
        }
        let check = |ends: &Ends| {
            self.check_may_begin(scope, Some(ends[0]))?;
            let mut buffers = ends.iter().filter(|region| region.bytes > 0);
            buffers.try_for_each(|region| self.check_on_our_gpu(region))
        };
        let calls = mesh.others().map(|other| (other, Lane::Collective));
        let (ends, arguments) = lent
            .and_then(|lent| check(&lent.0).map(|()| lent))
            .inspect_err(|error| self.refuse_after(error, context.caller, calls))?;

        let ours = Header::of_collective(signature, context.types, arguments)
            .asking_for(self.checking(), mesh.fallback.distrusts_any());
        let (id, headers) = self.or_end(self.swap_headers(context, ours))?;
        check_one_collective(&headers, mesh.rank)?;
        let (links, programs) = (mesh.fallback.for_collectives())
            .filter(|_| headers.iter().any(|header| header.falls_back()))
            .unwrap_or((&mesh.links, &self.programs));
        let route = programs.lock().route();
        let arguments: Vec<_> = headers.iter().map(|header| header.arguments).collect();
        let nothing = Region::pageable(0);
        let Some(operands) = agree(&arguments)?.operands(mesh.rank, ends, &nothing) else {
            return Ok(route);
        };
        let job = Job {
            collective: Some(&operands),
            moves: Moves::one(
                ends[0],
                std::slice::from_ref(ends[1]),
                Layout::Contiguous(operands.bytes()),
            ),
            ..self.job(context, ends[0], ends[1])
        };
        let run = |outboxes: &mut Option<_>| {
            let priority = context.options.priority_for(operands.bytes());
            let mut programs = programs.lock();
            let compiled = programs.program(mesh.rank, &operands, priority)?;
            let mut binding = programs.bind((mesh, links), scope, &compiled, &operands)?;
            drop(programs);
            let (executor, mut call) = (&mesh.engine.router.executor, Call::new(id, Vec::new()));
            if headers.iter().any(|header| header.checks())
                && let Some(crossings) = compiled.crossings(self.checking_of_a_checked_call())
            {
                call.comparing =
                    Comparing::of_a_schedule((mesh, scope), id, crossings, &mut binding)?;
            }
            let mut binding = Some(binding);
            if let Some(binding) = binding.take_if(|_| route != Route::Nccl) {
                *outboxes = Some(mesh.outboxes.write());
                self.check_not_ended()?;
                let place = (mesh.rank, mesh.gpu);
                call.over_links =
                    Some(executor.begin_rank(scope, &job, binding, &compiled.stages, place)?);
            } else {
                call.by_nccl = Some(NcclRun::begin(mesh, id, mesh.others().collect()));
            }
            let queue_by_nccl = |_: &[usize]| {
                let (nccl, binding) = (mesh.nccl(), binding.take().expect("a call is queued once"));
                executor.queue_rank_by_nccl(
                    scope,
                    &job,
                    binding,
                    mesh.rank,
                    (&nccl.communicator, &nccl.stream),
                )
            };
            let mut calls = [call];
            mesh.finish_calls(context, &mut calls, |_, _| Ok(()), queue_by_nccl)?;
            Ok::<_, Error>(calls[0].bad_link())
        };
        let bad_link = job.buffers().run_call(&context.borrower.has_written, || {
            // They are let go only once a failure has ended the group, since peers may still be reading them.
            let mut outboxes = None;
            self.or_end(run(&mut outboxes).map_err(|error| error.on_route(Some(route))))
        })?;
        bad_link.map_or(Ok(route), |link| {
            mesh.distrust(link, None);
            Err(self
                .spoil(context, link, Some(ends[1]))
                .on_route(Some(route)))
        })
    }

    /// Gives every rank's header. Every collective is posted to every peer, so its number is the same with all.
    fn swap_headers(&self, context: CallContext, ours: Header) -> Result<(CallId, Vec<Header>)> {
        let (mesh, signals) = (&self.mesh, &self.mesh.signals);
        let id = CallId {
            lane: Lane::Collective,
            number: mesh.collectives_made(),
        };
        let post = |rank| Asked::post(signals, rank, Lane::Collective, ours);
        let mut calls = [Call::new(id, mesh.others().map(post).collect())];
        mesh.finish_calls(
            context,
            &mut calls,
            |_, _| Ok(()),
            |_| unreachable!("no call has begun"),
        )?;
        let mut headers = Vec::from_iter(calls[0].asked.iter().filter_map(|asked| asked.theirs));
        headers.insert(mesh.rank, ours);
        Ok((id, headers))
    }

    /// The program of all the ranks, as [`Plan::steps`](crate::Plan::steps) prints one.
    pub fn steps(
        &self,
        agreed: Agreed,
        priority: impl FnOnce(usize) -> Priority,
    ) -> Result<String> {
        let nothing = Region::pageable(0);
        let Some(operands) = agreed.operands(self.mesh.rank, [&nothing; 2], &nothing) else {
            return Ok(String::new());
        };
        let mut programs = self.programs.lock();
        let compiled = programs.program(self.mesh.rank, &operands, priority(operands.bytes()))?;
        let (_, chunking) = programs.cut(&compiled, &operands);
        Ok(print_steps(
            compiled.priority,
            operands.bytes(),
            [(&compiled.pipeline, chunking)],
        ))
    }
}
