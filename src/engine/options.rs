//! What one handle has chosen for its copies.

use std::borrow::Cow;
use std::sync::Arc;

use crate::executor::{Job, Tracer};
use crate::memory::CallerStream;
use crate::plan::request::{End, Request, size_class};
use crate::plan::shape::Shape;
use crate::route::{Priority, Route, Transport};

pub(crate) type Progress = dyn Fn(u64, u64) + Send + Sync;

#[derive(Clone, Default)]
pub(crate) struct Options {
    pub route: Option<Route>,
    /// By default it goes by the copy's size.
    pub priority: Option<Priority>,
    pub via: Arc<[usize]>,
    /// For the groups that it joins.
    pub transport: Option<Transport>,
    /// Whether those groups run as kernels even if two members share a GPU. Only within one process do such kernels overlap.
    pub lets_kernels_share_a_gpu: bool,
    pub streams: Arc<[CallerStream]>,
    /// How many copies at once to prepare for. Zero counts as one.
    pub concurrency: usize,
    pub progress: Option<Arc<Progress>>,
    pub tracer: Option<Arc<Tracer>>,
    /// For trials: a recording runs its jobs this many times, back to back, and is always launched.
    pub recorded_runs: Option<usize>,
}

impl Options {
    pub fn priority_for(&self, bytes: usize) -> Priority {
        self.priority.unwrap_or(Priority::for_size(bytes))
    }

    pub fn without_progress(&self) -> Cow<'_, Self> {
        match self.progress {
            Some(_) => Cow::Owned(Self {
                progress: None,
                ..self.clone()
            }),
            None => Cow::Borrowed(self),
        }
    }

    #[inline]
    pub fn request(&self, src: End, dsts: impl IntoIterator<Item = End>, bytes: usize) -> Request {
        Request {
            src,
            dsts: dsts.into_iter().collect(),
            bytes: size_class(bytes),
            scatter: None,
            collective: None,
            is_captured: false,
            may_use_the_cpu: true,
            route: self.route,
            priority: self.priority_for(bytes),
            via: self.via.clone(),
        }
    }

    pub fn request_of_collective(&self, shape: &Arc<Shape>, bytes: usize) -> Request {
        Request {
            collective: Some(shape.clone()),
            ..self.request(
                shape.inputs[0],
                shape.gpus().into_iter().map(End::plain),
                bytes,
            )
        }
    }

    #[inline]
    pub fn request_for(&self, job: &Job) -> Request {
        if let Some(operands) = job.collective {
            return self.request_of_collective(&operands.shape, job.total_bytes());
        }
        let first = &job.moves.first;
        let mut request = self.request(
            first.src.end,
            first.dsts.iter().map(|dst| dst.end),
            job.total_bytes(),
        );
        request.scatter = job.moves.scatter();
        // Ordinary memory has one route only.
        if first.dsts.len() == 1 && [request.src, request.dsts[0]].contains(&End::Pageable) {
            request.route = None;
        }
        request
    }
}
