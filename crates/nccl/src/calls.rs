//! The collectives, sends and receives.

use std::ffi::c_int;

use gpuferry::{Collective, Conversion, RawCall, RawOperation};

use crate::communicator::{Handle, Rank};
use crate::data_type::{DataType, Reducing};
use crate::export::exports_of_a_communicator;
use crate::failure::{Failure, Result};
use crate::grouping::call;
use crate::reductions::reduction_of;

/// A collective's buffers, as NCCL's functions take them.
struct Buffers {
    /// The addresses of the input and the output.
    starts: [u64; 2],
    /// For each of the two, how many times `count` elements it holds.
    parts: [usize; 2],
    count: usize,
    data_type: c_int,
}

impl Buffers {
    fn new(starts: [u64; 2], parts: [usize; 2], count: usize, data_type: c_int) -> Self {
        Self {
            starts,
            parts,
            count,
            data_type,
        }
    }

    fn for_collective(
        self,
        (collective, conversion): (Collective<u8>, Conversion),
        root: Option<usize>,
    ) -> Result<RawOperation> {
        let data_type = DataType::numbered(self.data_type)?;
        let end = |side: usize| data_type.buffer(self.starts[side], self.count, self.parts[side]);
        Ok(RawOperation::Collective {
            collective,
            root,
            input: end(0)?,
            output: end(1)?,
            conversion,
        })
    }

    fn moved(self, collective: Collective<u8>, root: Option<usize>) -> Result<RawOperation> {
        self.for_collective((collective, Conversion::default()), root)
    }

    fn reduced(
        self,
        rank: &Rank,
        (reducing, operator): (Reducing, c_int),
        root: Option<usize>,
    ) -> Result<RawOperation> {
        let data_type = DataType::numbered(self.data_type)?;
        let (reduction, factor) = reduction_of(rank, operator, self.data_type)?;
        let (collective, float8) = (
            (data_type.collective)(reducing, reduction),
            data_type.float8,
        );
        self.for_collective((collective, Conversion { factor, float8 }), root)
    }
}

impl Rank {
    /// Checks a peer or a root now, so that in a group the call that names it is the one that fails.
    fn other(&self, number: c_int) -> Result<usize> {
        let known = usize::try_from(number)
            .ok()
            .filter(|&other| other < self.size);
        known.ok_or_else(|| {
            Failure::argument(format!(
                "there is no rank {number} in a communicator of size {}; ranks count from 0",
                self.size
            ))
        })
    }
}

/// Defines functions that make one call on a stream. Each body gives its [`RawOperation`].
macro_rules! operations {
    ($(fn $name:ident($($argument:ident: $type:ty),*) with $rank:ident $body:block)*) => {$(
        exports_of_a_communicator! {
            fn $name($($argument: $type,)* comm: Handle, stream: u64) with comm => $rank, {
                call($rank, RawCall { operation: $body?, stream })
            }
        }
    )*};
}

operations! {
    fn ncclAllReduce(input: u64, output: u64, count: usize, data_type: c_int, operator: c_int) with rank {
        Buffers::new([input, output], [1, 1], count, data_type).reduced(rank, (Reducing::ToAll, operator), None)
    }

    fn ncclReduce(input: u64, output: u64, count: usize, data_type: c_int, operator: c_int, root: c_int) with rank {
        Buffers::new([input, output], [1, 1], count, data_type).reduced(rank, (Reducing::ToRoot, operator), Some(rank.other(root)?))
    }

    fn ncclReduceScatter(input: u64, output: u64, count: usize, data_type: c_int, operator: c_int) with rank {
        Buffers::new([input, output], [rank.size, 1], count, data_type).reduced(rank, (Reducing::Scattering, operator), None)
    }

    fn ncclAllGather(input: u64, output: u64, count: usize, data_type: c_int) with rank {
        Buffers::new([input, output], [1, rank.size], count, data_type).moved(Collective::all_gather(), None)
    }

    fn ncclAlltoAll(input: u64, output: u64, count: usize, data_type: c_int) with rank {
        Buffers::new([input, output], [rank.size; 2], count, data_type).moved(Collective::all_to_all(), None)
    }

    fn ncclBroadcast(input: u64, output: u64, count: usize, data_type: c_int, root: c_int) with rank {
        Buffers::new([input, output], [1, 1], count, data_type).moved(Collective::broadcast(), Some(rank.other(root)?))
    }

    fn ncclBcast(buffer: u64, count: usize, data_type: c_int, root: c_int) with rank {
        Buffers::new([buffer; 2], [1, 1], count, data_type).moved(Collective::broadcast(), Some(rank.other(root)?))
    }

    fn ncclGather(input: u64, output: u64, count: usize, data_type: c_int, root: c_int) with rank {
        Buffers::new([input, output], [1, rank.size], count, data_type).moved(Collective::gather(), Some(rank.other(root)?))
    }

    fn ncclScatter(input: u64, output: u64, count: usize, data_type: c_int, root: c_int) with rank {
        Buffers::new([input, output], [rank.size, 1], count, data_type).moved(Collective::scatter(), Some(rank.other(root)?))
    }

    fn ncclSend(start: u64, count: usize, data_type: c_int, peer: c_int) with rank {
        let src = DataType::numbered(data_type)?.buffer(start, count, 1)?;
        rank.other(peer).map(|to| RawOperation::Send { to, src })
    }

    fn ncclRecv(start: u64, count: usize, data_type: c_int, peer: c_int) with rank {
        let dst = DataType::numbered(data_type)?.buffer(start, count, 1)?;
        rank.other(peer).map(|from| RawOperation::Recv { from, dst })
    }
}
