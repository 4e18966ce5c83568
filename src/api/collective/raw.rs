//! Checks a collective on raw addresses. A group's other calls are checked as they are made, and so too late to leave no trace.

use super::operands::{Description, Root};
use crate::error::Result;
use crate::memory::Region;
use crate::plan::shape::Kind;
use crate::reduce::{Number, Operator};

impl Description {
    pub fn is_an_all_reduce(&self) -> bool {
        (self.kind, self.root) == (Kind::Reduce, Root::None)
    }

    /// Whether a rank with no bytes of its own can tell that no rank has any.
    pub fn has_even_parts(&self) -> bool {
        self.counts.is_none()
    }

    /// How many times as long as an output the input of a reduction is.
    pub fn rows_of_an_input(&self, size: usize) -> usize {
        match self.kind {
            Kind::ReduceScatter => size,
            _ => 1,
        }
    }

    /// The same collective, as it finds 8-bit floats in its buffers.
    pub fn of_single_bytes(&self) -> Self {
        let narrow = |operator| Operator {
            number: Number::U8,
            ..operator
        };
        Self {
            element_bytes: 1,
            operator: self.operator.map(narrow),
            ..self.clone()
        }
    }

    /// Refuses all that a queued call would. An end that the rank does not have is empty.
    pub fn check_own_side(
        &self,
        (rank, size): (usize, usize),
        root: Option<usize>,
        [input, output]: [&Region; 2],
    ) -> Result<()> {
        let is_in_place = self.is_in_place_on(input, output);
        let arguments = self.arguments_of_rank(size, root, is_in_place, [input, output])?;
        // The commonest call is spared the work of presuming every rank's lengths.
        let is_plain = input.bytes == output.bytes && arguments.offset_of_own_part().is_none();
        if self.is_an_all_reduce() && is_plain {
            self.check_whole_elements("input", rank, input.bytes)
        } else if self
            .messages_of_own_counts(rank, [input, output])?
            .is_some()
        {
            Ok(())
        } else {
            self.for_queued_rank((rank, size), root, is_in_place, arguments)
                .map(drop)
        }
    }
}
