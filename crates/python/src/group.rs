//! The `Group` class.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use gpuferry::{Error, Runner};
use pyo3::prelude::*;

use crate::array::Array;
use crate::blocking;
use crate::buffer::{Allocation, Buffer};
use crate::collectives::{Kind, Moving, Reducing};
use crate::dtype::{DType, named_dtype};
use crate::failure::check_not_forked;
use crate::failure::{Count, Failure, Outcome, duration};
use crate::group_buffers::{Buffers, with_buffers};
use crate::import::{Access, import};
use crate::instance::Handle;
use crate::process::Guarded;
use crate::receipt::Receipt;
use crate::shared_group::SharedGroup;

type Object<'py> = Bound<'py, PyAny>;

/// One rank of a set of processes that send GPU memory to each other, from `Ferry.join_group`.
///
/// Messages between two ranks match in order. Their sizes in bytes must agree, and so must their
/// dtypes, unless one end is a row of bytes. A call blocks until its part is over, unless the group is
/// `queued` or the call joins a graph. An array that is strided, or is not on the group's GPU, is
/// copied through a buffer there. A dead member ends
/// the group with `GroupEndedError`. So does one that is ten minutes late, or later than the Ferry's
/// `timeout` if that was given, and so does Ctrl-C in a message or a collective.
#[pyclass(frozen, module = "gpuferry")]
pub struct Group {
    shared: Guarded<Arc<SharedGroup>>,
    is_queued: AtomicBool,
    /// Without them, queued calls block.
    has_kernels: bool,
    /// This process's rank.
    #[pyo3(get)]
    rank: usize,
    /// How many ranks there are.
    #[pyo3(get)]
    size: usize,
    /// The ordinal of this member's GPU.
    #[pyo3(get)]
    gpu: usize,
}

/// A call as its peers see it.
#[derive(Clone, Copy)]
enum Call {
    Messages {
        to: Option<usize>,
        from: Option<usize>,
    },
    Collective,
}

impl Call {
    /// Tells the peers that it will not be made, since they would wait for it.
    fn refuse(self, group: &mut gpuferry::Group) {
        match self {
            Self::Messages { to, from } => group.refuse_messages(to, from),
            Self::Collective => group.refuse_collective(),
        }
    }
}

/// Whether the caller is meant to make the same call again, which must then match the peers' call.
fn is_worth_repeating(failure: &Failure) -> bool {
    matches!(failure, Failure::Library(error)
        if error.is_retryable() || matches!(**error, Error::Unreported { .. }))
}

impl Group {
    pub fn new(handle: Arc<Handle>, group: gpuferry::Group) -> Self {
        let (rank, size, gpu) = (group.rank(), group.size(), group.gpu());
        Self {
            is_queued: AtomicBool::new(false),
            has_kernels: group.check_runner(Runner::Kernels).is_ok(),
            shared: Guarded::new(Arc::new(SharedGroup::new(handle, group))),
            rank,
            size,
            gpu,
        }
    }

    fn import_both(&self, [src, dst]: [Option<&Object>; 2]) -> Outcome<[Option<Array>; 2]> {
        let import = |object: Option<&Object>, access, role: &str| {
            let array =
                object.map(|object| import(&self.shared.handle, object, access, || role.into()));
            array.transpose()
        };
        Ok([
            import(src, Access::Read, "the source")?,
            import(dst, Access::Write, "the destination")?,
        ])
    }

    fn unless_refused<T>(&self, py: Python, call: Call, arguments: Outcome<T>) -> Outcome<T> {
        if arguments.is_err() {
            let told = self.in_step(py, move |_, group| {
                call.refuse(group);
                Ok(())
            });
            if let Err(interrupt @ Failure::Python(_)) = told {
                return Err(interrupt);
            }
        }
        arguments
    }

    /// A send, a receive or both, each given with its rank.
    fn run_messages(
        &self,
        py: Python,
        ends: [Option<(Count, &Object)>; 2],
        make: impl FnOnce(&mut gpuferry::Group, Buffers) -> gpuferry::Result<gpuferry::Receipt>
        + Send
        + 'static,
    ) -> Outcome<Receipt> {
        let [to, from] = ends.map(|end| end.map(|(rank, _)| rank.0));
        let call = Call::Messages { to, from };
        let arrays = self.import_both(ends.map(|end| end.map(|(_, array)| array)));
        let arrays = self.unless_refused(py, call, arrays)?;
        self.run(py, call, arrays, false, None, make)
    }

    /// `dtype` is a collective's, if the caller has named it.
    fn run(
        &self,
        py: Python,
        call: Call,
        arrays: [Option<Array>; 2],
        keeps_output: bool,
        dtype: Option<&DType>,
        make: impl FnOnce(&mut gpuferry::Group, Buffers) -> gpuferry::Result<gpuferry::Receipt>
        + Send
        + 'static,
    ) -> Outcome<Receipt> {
        let [sent, received] = arrays.each_ref().map(|array| {
            let typed = array.as_ref().filter(|array| !array.layout.is_raw());
            let dtype = dtype.or(typed.map(|array| &array.layout.dtype));
            dtype.filter(|dtype| !dtype.is_void()).map(DType::to_string)
        });
        let is_queued = self.has_kernels && self.is_queued.load(Ordering::Relaxed);
        let run = move |handle: &Handle, group: &mut gpuferry::Group| {
            group.set_element_types(sent.as_deref(), received.as_deref());
            let (mut is_made, mut peers_are_done) = (false, false);
            let outcome = with_buffers(
                handle,
                (group.gpu(), is_queued),
                arrays,
                keeps_output,
                |buffers| {
                    is_made = true;
                    make(group, buffers).inspect(|_| peers_are_done = true)
                },
            );
            // The result has not reached the caller's array, and a retry would take the next message.
            if outcome.is_err() && peers_are_done {
                group.abort();
            } else if !is_made && !outcome.as_ref().is_err_and(is_worth_repeating) {
                call.refuse(group);
            }
            outcome
        };
        let shared = &self.shared;
        // A queued call waits for no peer, so it is spared the hand-over to a worker.
        let (receipt, route) = match is_queued {
            true => blocking::queue(py, || shared.with_group(|group| run(&shared.handle, group))),
            false => self.in_step(py, run),
        }?;
        Ok(Receipt::new(&shared.handle.instance, receipt).with_route(route))
    }

    /// Makes a call that the peers make too. After Ctrl-C the caller cannot tell whether it was made, so the group ends.
    fn in_step<R: Send + 'static>(
        &self,
        py: Python,
        call: impl FnOnce(&Handle, &mut gpuferry::Group) -> Outcome<R> + Send + 'static,
    ) -> Outcome<R> {
        let shared = Arc::clone(&self.shared);
        let outcome = blocking::wait_or_withdraw(py, move || {
            shared.with_group(|group| call(&shared.handle, group))
        });
        if matches!(outcome, Err(Failure::Python(_))) {
            py.detach(|| self.shared.abort());
        }
        outcome
    }

    /// With no `out` and no root, it is in place.
    fn collective(
        &self,
        py: Python,
        kind: Outcome<Kind>,
        root: Option<Count>,
        [input, out]: [Option<Object>; 2],
        dtype: Option<Object>,
    ) -> Outcome<Receipt> {
        let is_in_place = root.is_none() && out.is_none();
        let [input, out] = if is_in_place {
            [None, input]
        } else {
            [input, out]
        };
        let check = || {
            let (kind, arrays) = (kind?, self.import_both([input.as_ref(), out.as_ref()])?);
            let named = dtype.as_ref().map(named_dtype).transpose()?;
            let collective = kind.on_elements_of(named.clone(), arrays.iter().flatten())?;
            Ok((collective, arrays, named))
        };
        let (collective, arrays, named) = self.unless_refused(py, Call::Collective, check())?;
        self.run(
            py,
            Call::Collective,
            arrays,
            is_in_place,
            named.as_ref(),
            move |group, Buffers { input, output }| match root {
                Some(Count(root)) => group.collective_with_root(&collective, root, input, output),
                None if is_in_place => group.collective_in_place(&collective, output),
                None => group.collective(&collective, input, output),
            },
        )
    }

    fn wait_for(
        &self,
        py: Python,
        from: Option<usize>,
        timeout: Option<f64>,
    ) -> Outcome<(usize, usize)> {
        check_not_forked()?;
        let timeout = timeout.map(duration).transpose()?;
        let shared = Arc::clone(&self.shared);
        let cancels = shared.cancels();
        let outcome = blocking::wait(py, move || shared.wait_for_message(from, timeout, cancels));
        // After Ctrl-C, the worker would go on waiting.
        if matches!(outcome, Err(Failure::Python(_))) {
            self.shared.cancel();
        }
        outcome
    }

    /// Leaves out what only the root gives.
    fn at_root<'py>(&self, root: Count, array: Option<Object<'py>>) -> Option<Object<'py>> {
        array.filter(|_| root.0 == self.rank)
    }
}

#[pymethods]
impl Group {
    /// Whether a collective, `send`, `recv` or `exchange` returns once it is on its array's stream.
    ///
    /// Both ends of a call must use the same form. Queued calls that do not match end the group, and a
    /// failure is raised by the receipt or else by the next call. On a stream that is being captured,
    /// calls join the graph whatever this says.
    #[getter]
    fn queued(&self) -> bool {
        self.is_queued.load(Ordering::Relaxed)
    }

    #[setter]
    fn set_queued(&self, py: Python, is_queued: bool) -> Outcome<()> {
        blocking::queue(py, || {
            self.shared.with_group(|group| {
                group.set_queued(is_queued)?;
                self.is_queued.store(is_queued, Ordering::Relaxed);
                Ok(())
            })
        })
    }

    /// Raises the reason if "kernels" or "copy-engines" do not run this group's queued calls.
    ///
    /// Without kernels, queued calls block, and no call can be captured.
    fn check_runner(&self, py: Python, runner: &str) -> Outcome<()> {
        let runner = runner.parse()?;
        blocking::queue(py, || {
            self.shared
                .with_group(|group| Ok(group.check_runner(runner)?))
        })
    }

    /// Sends `src` to rank `to`, which must be receiving as many bytes.
    fn send(&self, to: Count, src: &Object) -> Outcome<Receipt> {
        self.run_messages(src.py(), [Some((to, src)), None], move |group, buffers| {
            group.send(to.0, buffers.input)
        })
    }

    /// Receives into `dst` from rank `sender`, which must not be later than the group allows.
    fn recv(&self, sender: Count, dst: &Object) -> Outcome<Receipt> {
        self.run_messages(
            dst.py(),
            [None, Some((sender, dst))],
            move |group, buffers| group.recv(sender.0, buffers.output),
        )
    }

    /// Sends and receives at once, so that a pair or a ring of ranks can all do so together.
    fn exchange(&self, to: Count, src: &Object, sender: Count, dst: &Object) -> Outcome<Receipt> {
        self.run_messages(
            src.py(),
            [Some((to, src)), Some((sender, dst))],
            move |group, buffers| group.exchange(to.0, buffers.input, sender.0, buffers.output),
        )
    }

    /// Waits until rank `sender` is sending, and returns the message's size in bytes.
    ///
    /// The message stays to be received. It waits without limit, or raises `TimedOutError` after
    /// `timeout` seconds; `cancel` makes it raise `CancelledError`. The group goes on after either.
    #[pyo3(signature = (sender, timeout=None))]
    fn wait_for_message(&self, py: Python, sender: Count, timeout: Option<f64>) -> Outcome<usize> {
        Ok(self.wait_for(py, Some(sender.0), timeout)?.1)
    }

    /// As `wait_for_message`, for whichever rank sends first. It returns that rank, and the size.
    #[pyo3(signature = (timeout=None))]
    fn wait_for_any_message(&self, py: Python, timeout: Option<f64>) -> Outcome<(usize, usize)> {
        self.wait_for(py, None, timeout)
    }

    /// As `wait_for_message`, and then receives the message into a new buffer.
    #[pyo3(signature = (sender, timeout=None))]
    fn recv_new(&self, py: Python, sender: Count, timeout: Option<f64>) -> Outcome<Buffer> {
        let nbytes = self.wait_for_message(py, sender, timeout)?;
        let allocation = blocking::queue(py, || {
            Allocation::new(&self.shared.handle.instance, self.gpu, nbytes)
        })?;
        let arrays = [None, Some(Array::of(allocation.clone()))];
        let call = Call::Messages {
            to: None,
            from: Some(sender.0),
        };
        self.run(py, call, arrays, false, None, move |group, buffers| {
            // Only a blocking send tells its length, and only a blocking receive matches that.
            let is_queued = group.is_queued();
            group.set_queued(false)?;
            let received = group.recv(sender.0, buffers.output);
            group.set_queued(is_queued).and(received)
        })?;
        Ok(Buffer(allocation))
    }

    /// Ends the waits for a message that other threads have begun.
    fn cancel(&self) -> Outcome<()> {
        check_not_forked()?;
        self.shared.cancel();
        Ok(())
    }

    /// This member's part in `Ferry.all_reduce`. Every member calls it.
    #[pyo3(signature = (array, out=None, *, op="sum", dtype=None))]
    fn all_reduce(
        &self,
        py: Python,
        array: Object,
        out: Option<Object>,
        op: &str,
        dtype: Option<Object>,
    ) -> Outcome<Receipt> {
        self.collective(
            py,
            Reducing::AllReduce.by(op),
            None,
            [Some(array), out],
            dtype,
        )
    }

    /// This member's part in `Ferry.reduce`. Only rank `root` needs `out`.
    #[pyo3(signature = (array, out=None, *, root, op="sum", dtype=None))]
    fn reduce(
        &self,
        py: Python,
        array: Object,
        out: Option<Object>,
        root: Count,
        op: &str,
        dtype: Option<Object>,
    ) -> Outcome<Receipt> {
        self.collective(
            py,
            Reducing::Reduce.by(op),
            Some(root),
            [Some(array), self.at_root(root, out)],
            dtype,
        )
    }

    /// This member's part in `Ferry.reduce_scatter`.
    #[pyo3(signature = (array, out=None, *, op="sum", dtype=None))]
    fn reduce_scatter(
        &self,
        py: Python,
        array: Object,
        out: Option<Object>,
        op: &str,
        dtype: Option<Object>,
    ) -> Outcome<Receipt> {
        self.collective(
            py,
            Reducing::ReduceScatter.by(op),
            None,
            [Some(array), out],
            dtype,
        )
    }

    /// This member's part in `Ferry.all_gather`.
    #[pyo3(signature = (array, out=None, *, dtype=None))]
    fn all_gather(
        &self,
        py: Python,
        array: Object,
        out: Option<Object>,
        dtype: Option<Object>,
    ) -> Outcome<Receipt> {
        self.collective(
            py,
            Ok(Kind::Moving(Moving::AllGather)),
            None,
            [Some(array), out],
            dtype,
        )
    }

    /// This member's part in `Ferry.gather`. Only rank `root` needs `out`.
    #[pyo3(signature = (array, out=None, *, root, dtype=None))]
    fn gather(
        &self,
        py: Python,
        array: Object,
        out: Option<Object>,
        root: Count,
        dtype: Option<Object>,
    ) -> Outcome<Receipt> {
        self.collective(
            py,
            Ok(Kind::Moving(Moving::Gather)),
            Some(root),
            [Some(array), self.at_root(root, out)],
            dtype,
        )
    }

    /// This member's part in `Ferry.scatter`. Every rank but `root` may give None as `src`.
    #[pyo3(signature = (src, out, *, root, dtype=None))]
    fn scatter(
        &self,
        py: Python,
        src: Option<Object>,
        out: Object,
        root: Count,
        dtype: Option<Object>,
    ) -> Outcome<Receipt> {
        self.collective(
            py,
            Ok(Kind::Moving(Moving::Scatter)),
            Some(root),
            [self.at_root(root, src), Some(out)],
            dtype,
        )
    }

    /// Gives every member's `array` what rank `root` has in its own.
    #[pyo3(signature = (array, *, root))]
    fn broadcast(&self, py: Python, array: Object, root: Count) -> Outcome<Receipt> {
        let arrays = self.import_both([None, Some(&array)]);
        let arrays = self.unless_refused(py, Call::Collective, arrays)?;
        self.run(
            py,
            Call::Collective,
            arrays,
            root.0 == self.rank,
            None,
            move |group, buffers| group.broadcast(buffers.output, root.0),
        )
    }

    /// Returns once every member has called it. It waits for no stream.
    fn barrier(&self, py: Python) -> Outcome<()> {
        self.in_step(py, |_, group| Ok(group.barrier()?))
    }

    /// Forms a new group of the members that give each `color`, in the order of their keys and then of their
    /// ranks. Every member calls it, and one that gives None gets None.
    #[pyo3(signature = (color, key=0))]
    fn split(&self, py: Python, color: Option<Count>, key: i64) -> Outcome<Option<Self>> {
        let group = self.in_step(py, move |_, group| {
            Ok(group.split(color.map(|color| color.0), key)?)
        })?;
        Ok(group.map(|group| Self::new(Arc::clone(&self.shared.handle), group)))
    }

    /// This member's part in `Ferry.all_to_all`. Every member gives the same `counts`, or each gives only
    /// its `own_counts`: the elements that it sends to each rank, and those that it receives from each.
    #[pyo3(signature = (array, out=None, *, counts=None, own_counts=None, dtype=None))]
    fn all_to_all(
        &self,
        py: Python,
        array: Object,
        out: Option<Object>,
        counts: Option<Vec<Vec<Count>>>,
        own_counts: Option<[Vec<Count>; 2]>,
        dtype: Option<Object>,
    ) -> Outcome<Receipt> {
        let kind = match (counts, own_counts) {
            (counts, None) => Ok(Kind::all_to_all(counts)),
            (None, Some(own)) => Ok(Kind::Moving(Moving::AllToAllOfRank(
                own.map(|row| row.iter().map(|count| count.0).collect()),
            ))),
            _ => Err(Failure::argument(
                "an all-to-all was given `counts` and `own_counts`; give one",
            )),
        };
        self.collective(py, kind, None, [Some(array), out], dtype)
    }

    /// Cancels any wait for a message, and leaves the group. So does the end of a `with` block.
    fn close(&self, py: Python) -> Outcome<()> {
        self.cancel()?;
        let shared = Arc::clone(&self.shared);
        blocking::wait(py, move || shared.close())
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python, _exception: Object) -> Outcome<()> {
        self.close(py)
    }

    fn __repr__(&self) -> String {
        format!(
            "<gpuferry.Group, rank {} of {} on GPU {}>",
            self.rank, self.size, self.gpu
        )
    }
}
