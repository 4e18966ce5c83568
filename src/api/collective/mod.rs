//! Collectives: what one is, and the calls that run one.

mod calls;
mod in_group;
mod operands;
mod queued;
mod raw;

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;

use crate::plan::shape::Kind;
use crate::reduce::{Operator, Reducible, Reduction};
pub(super) use operands::Description;
use operands::{Counts, Root};

/// What a few GPUs are to do together with elements of type `T`. It holds no buffer, and can be used
/// again and again.
///
/// Run it with [`Ferry::collective`](crate::Ferry::collective) or
/// [`Ferry::collective_in_place`](crate::Ferry::collective_in_place), or add it to a
/// [`Batch`](crate::Batch) to replay it. The *members* are the GPUs of the buffers, in the order that
/// those are given. There are from 1 to 16.
///
/// ```
/// # use gpuferry::{Collective, Ferry, sim::{Machine, Simulator}};
/// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
/// let inputs = [ferry.alloc_from::<u32>(0, &[1, 2])?, ferry.alloc_from(1, &[3])?];
/// let mut outputs = [ferry.alloc(0, 3)?, ferry.alloc(1, 3)?];
/// ferry.collective(&Collective::all_gather(), &inputs, &mut outputs)?;
/// assert_eq!(ferry.to_vec(&outputs[1])?, [1, 2, 3]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Collective<T> {
    pub(super) description: Description,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> Collective<T> {
    fn new(name: &'static str, kind: Kind, root: Root) -> Self {
        let description = Description {
            name,
            kind,
            root,
            element_bytes: size_of::<T>(),
            operator: None,
            counts: None,
        };
        Self {
            description,
            element: PhantomData,
        }
    }

    /// Every output gets all the inputs, end to end. The inputs may differ in length.
    ///
    /// In place, each member starts with its own [part](Collective::part) of its buffer filled in.
    ///
    /// ```
    /// # use gpuferry::{Collective, Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let mut buffers = [ferry.alloc_from::<u32>(0, &[1, 0])?, ferry.alloc_from(1, &[0, 2])?];
    /// ferry.collective_in_place(&Collective::all_gather(), &mut buffers)?;
    /// assert_eq!(ferry.to_vec(&buffers[0])?, [1, 2]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn all_gather() -> Self {
        Self::new("an all-gather", Kind::Gather, Root::None)
    }

    /// The same to one output, on any GPU.
    ///
    /// ```
    /// # use gpuferry::{Collective, Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let inputs = [ferry.alloc_from::<u32>(0, &[1])?, ferry.alloc_from(1, &[2])?];
    /// let mut output = [ferry.alloc(1, 2)?];
    /// ferry.collective(&Collective::gather(), &inputs, &mut output)?;
    /// assert_eq!(ferry.to_vec(&output[0])?, [1, 2]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn gather() -> Self {
        Self::new("a gather", Kind::Gather, Root::Output)
    }

    /// Every output gets the one input, which is on any GPU.
    ///
    /// ```
    /// # use gpuferry::{Collective, Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let mut outputs = [ferry.alloc(0, 2)?, ferry.alloc(1, 2)?];
    /// ferry.collective(&Collective::broadcast(), &[ferry.alloc_from::<u32>(0, &[1, 2])?], &mut outputs)?;
    /// assert_eq!(ferry.to_vec(&outputs[1])?, [1, 2]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn broadcast() -> Self {
        Self::new("a broadcast", Kind::Gather, Root::Input)
    }

    /// One input, on any GPU, is cut among the outputs, by their lengths.
    ///
    /// ```
    /// # use gpuferry::{Collective, Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let mut outputs = [ferry.alloc(0, 1)?, ferry.alloc(1, 2)?];
    /// ferry.collective(&Collective::scatter(), &[ferry.alloc_from::<u32>(0, &[1, 2, 3])?], &mut outputs)?;
    /// assert_eq!(ferry.to_vec(&outputs[1])?, [2, 3]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn scatter() -> Self {
        Self::new("a scatter", Kind::ReduceScatter, Root::Input)
    }

    /// Each input is cut into [parts](Collective::part), and output `j` gets part `j` of every input,
    /// end to end. In place, the members must divide the length.
    ///
    /// ```
    /// # use gpuferry::{Collective, Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let mut buffers = [ferry.alloc_from::<u32>(0, &[1, 2])?, ferry.alloc_from(1, &[3, 4])?];
    /// ferry.collective_in_place(&Collective::all_to_all(), &mut buffers)?;
    /// assert_eq!(ferry.to_vec(&buffers[0])?, [1, 3]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn all_to_all() -> Self {
        Self::new("an all-to-all", Kind::AllToAll, Root::None)
    }

    /// The same with `counts[i][j]` elements going from input `i` to output `j`, as tokens go to
    /// their experts. Any count may be zero. It cannot run in place.
    ///
    /// ```
    /// # use gpuferry::{Collective, Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let inputs = [ferry.alloc_from::<u32>(0, &[1, 2, 3])?, ferry.alloc_from(1, &[4])?];
    /// let mut outputs = [ferry.alloc(0, 1)?, ferry.alloc(1, 3)?];
    /// ferry.collective(&Collective::all_to_all_with(&[[1, 2], [0, 1]]), &inputs, &mut outputs)?;
    /// assert_eq!(ferry.to_vec(&outputs[1])?, [2, 3, 4]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn all_to_all_with(counts: &[impl AsRef<[usize]>]) -> Self {
        let rows = counts.iter().map(|row| row.as_ref().to_vec());
        let mut collective = Self::all_to_all();
        collective.description.counts = Some(Counts::All(rows.collect()));
        collective
    }

    /// The same for a rank of a [`Group`](crate::Group) that knows only its own counts: it sends
    /// `sent[j]` elements to rank `j`, and receives `received[i]` from rank `i`.
    ///
    /// ```
    /// # use gpuferry::Collective;
    /// # let two_ranks = include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/two_ranks.rs"));
    /// # two_ranks(|ferry, group| group.collective(&Collective::all_to_all_of_rank(&[0, 1], &[2, 1]), &ferry.alloc_from(1, &[4_u32])?, &mut ferry.alloc(1, 3)?)?.wait(), |ferry, group| {
    /// let (tokens, mut arrived) = (ferry.alloc_from::<u32>(0, &[1, 2, 3])?, ferry.alloc(0, 1)?);
    /// group.collective(&Collective::all_to_all_of_rank(&[1, 2], &[1, 0]), &tokens, &mut arrived)?;
    /// assert_eq!(ferry.to_vec(&arrived)?, [1]);
    /// # Ok(()) });
    /// ```
    pub fn all_to_all_of_rank(sent: &[usize], received: &[usize]) -> Self {
        let mut collective = Self::all_to_all();
        collective.description.counts = Some(Counts::Own(Arc::new([sent.into(), received.into()])));
        collective
    }

    pub(crate) fn broadcast_in_place() -> Self {
        Self::new("a broadcast in place", Kind::Gather, Root::Sender)
    }

    /// An all-gather that is one step of another call of a group's, and matches only that call.
    pub(super) fn all_gather_for(call: &'static str) -> Self {
        Self::new(call, Kind::Gather, Root::None)
    }

    /// Which of `len` elements are one member's part, where no buffer's length says. The parts are as
    /// equal as can be, with the longer ones first.
    ///
    /// ```
    /// let parts = [0, 1, 2].map(|member| gpuferry::Collective::<f32>::part(10, 3, member));
    /// assert_eq!(parts, [0..4, 4..7, 7..10]);
    /// ```
    pub fn part(len: usize, members: usize, member: usize) -> Range<usize> {
        operands::even_part(len, members, member)
    }
}

impl<T: Reducible> Collective<T> {
    fn reducing(mut self, reduction: Reduction) -> Self {
        self.description.operator = Some(Operator {
            number: T::REDUCED_AS,
            reduction,
        });
        self
    }

    /// Every output gets the inputs' reduction, with the same bits.
    ///
    /// ```
    /// # use gpuferry::{Collective, Ferry, Reduction, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let inputs = [ferry.alloc_from(0, &[1, 5])?, ferry.alloc_from(1, &[4, 2])?];
    /// let mut outputs = [ferry.alloc(0, 2)?, ferry.alloc(1, 2)?];
    /// ferry.collective(&Collective::all_reduce(Reduction::Max), &inputs, &mut outputs)?;
    /// assert_eq!(ferry.to_vec(&outputs[0])?, [4, 5]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn all_reduce(reduction: Reduction) -> Self {
        Self::new("an all-reduce", Kind::Reduce, Root::None).reducing(reduction)
    }

    /// The same to one output, on any GPU.
    ///
    /// ```
    /// # use gpuferry::{Collective, Ferry, Reduction, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let inputs = [ferry.alloc_from(0, &[0.5_f32])?, ferry.alloc_from(1, &[2.0])?];
    /// let mut output = [ferry.alloc(0, 1)?];
    /// ferry.collective(&Collective::reduce(Reduction::Sum), &inputs, &mut output)?;
    /// assert_eq!(ferry.to_vec(&output[0])?, [2.5]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn reduce(reduction: Reduction) -> Self {
        Self::new("a reduce", Kind::Reduce, Root::Output).reducing(reduction)
    }

    /// The inputs' reduction is cut among the outputs, by their lengths.
    ///
    /// In place, each member gets its own [part](Collective::part), and the rest of its buffer stays as it is.
    ///
    /// ```
    /// # use gpuferry::{Collective, Ferry, Reduction, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let inputs = [ferry.alloc_from(0, &[1, 2, 3])?, ferry.alloc_from(1, &[10, 20, 30])?];
    /// let mut outputs = [ferry.alloc(0, 2)?, ferry.alloc(1, 1)?];
    /// ferry.collective(&Collective::reduce_scatter(Reduction::Sum), &inputs, &mut outputs)?;
    /// assert_eq!(ferry.to_vec(&outputs[0])?, [11, 22]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn reduce_scatter(reduction: Reduction) -> Self {
        Self::new("a reduce-scatter", Kind::ReduceScatter, Root::None).reducing(reduction)
    }
}

impl<T> Collective<T> {
    /// The same on buffers of bytes, for a caller who learns the type at run time. The buffers must
    /// still hold whole elements, and counts still count those.
    ///
    /// ```
    /// # use gpuferry::{Collective, Ferry, Reduction, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let bytes = 200_i32.to_ne_bytes();
    /// let mut buffers = [ferry.alloc_from(0, &bytes)?, ferry.alloc_from(1, &bytes)?];
    /// ferry.collective_in_place(&Collective::<i32>::all_reduce(Reduction::Sum).of_bytes(), &mut buffers)?;
    /// assert_eq!(ferry.to_vec(&buffers[0])?, 400_i32.to_ne_bytes());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn of_bytes(&self) -> Collective<u8> {
        Collective {
            description: self.description.clone(),
            element: PhantomData,
        }
    }

    /// [`Collective::of_bytes`] for elements that are each a row of `len` `T`s, for a caller who
    /// learns their size at run time. Counts then count rows, and no part splits a row.
    ///
    /// ```
    /// # use gpuferry::{Collective, Ferry, sim::{Machine, Simulator}};
    /// # let ferry = Ferry::simulated(&Simulator::new(&Machine::preset("2x3090-nvlink")?))?;
    /// let mut words = [ferry.alloc_from(0, b"onetwo")?, ferry.alloc_from(1, b"sixten")?];
    /// ferry.collective_in_place(&Collective::<u8>::all_to_all().of_rows(3), &mut words)?;
    /// assert_eq!(ferry.to_vec(&words[0])?, b"onesix");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn of_rows(&self, len: usize) -> Collective<u8> {
        let mut collective = self.of_bytes();
        let bytes = &mut collective.description.element_bytes;
        *bytes = bytes.saturating_mul(len);
        collective
    }

    /// `None` if it has a single input or output, or counts.
    pub(crate) fn symmetric_kind(&self) -> Option<Kind> {
        let Description {
            kind, root, counts, ..
        } = &self.description;
        (*root == Root::None && counts.is_none()).then_some(*kind)
    }

    pub(crate) fn is_broadcast(&self) -> bool {
        (self.description.kind, self.description.root) == (Kind::Gather, Root::Input)
    }

    pub(crate) fn operator(&self) -> Option<Operator> {
        self.description.operator
    }
}

impl<T> Clone for Collective<T> {
    fn clone(&self) -> Self {
        Self {
            description: self.description.clone(),
            element: PhantomData,
        }
    }
}

impl<T> fmt::Debug for Collective<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Collective")
            .field(&self.description.name)
            .finish()
    }
}
