//! NCCL's reduction operators, and the premultiplied sums that a caller makes.

use std::collections::BTreeMap;
use std::ffi::c_int;

use gpuferry::{Factor, Reduction};

use crate::communicator::{Handle, Rank};
use crate::data_type::DataType;
use crate::export::{exports_of_a_communicator, place};
use crate::failure::{Failure, Result};

/// In the order of NCCL's numbers. A caller's own follow.
const BUILT_IN: [Reduction; 5] = [
    Reduction::Sum,
    Reduction::Product,
    Reduction::Max,
    Reduction::Min,
    Reduction::Average,
];
const FACTOR_ON_GPU: c_int = 0;
const FACTOR_ON_HOST: c_int = 1;

/// By their `ncclRedOp_t`, each with its `ncclDataType_t`.
pub type Premultiplied = BTreeMap<c_int, (c_int, Factor)>;

fn unknown(operator: c_int) -> Failure {
    Failure::argument(format!(
        "{operator} is not a reduction that was made for this communicator; check it, and that it has not been destroyed"
    ))
}

/// What an `ncclRedOp_t` stands for, on elements of an `ncclDataType_t`.
pub fn reduction_of(
    rank: &Rank,
    operator: c_int,
    data_type: c_int,
) -> Result<(Reduction, Option<Factor>)> {
    if let Some(&reduction) = BUILT_IN.get(operator as usize) {
        return Ok((reduction, None));
    }
    match rank.premultiplied.lock().get(&operator) {
        None => Err(unknown(operator)),
        Some(&(made_for, factor)) if made_for == data_type => Ok((Reduction::Sum, Some(factor))),
        Some((made_for, _)) => Err(Failure::argument(format!(
            "the reduction was made for data type {made_for}, and is given {data_type}; make one for each type"
        ))),
    }
}

exports_of_a_communicator! {
    fn ncclRedOpCreatePreMulSum(out: *mut c_int, scalar: *const u8, data_type: c_int, residence: c_int, comm: Handle) with comm => rank, {
        let (out, bytes) = (place(out)?, DataType::numbered(data_type)?.bytes);
        let factor = match residence {
            _ if scalar.is_null() => return Err(Failure::argument("the factor is null; give its address")),
            FACTOR_ON_GPU => Factor::At(scalar as u64),
            FACTOR_ON_HOST => {
                let mut bits = [0; 8];
                scalar.copy_to_nonoverlapping(bits.as_mut_ptr(), bytes);
                Factor::Bits(u64::from_le_bytes(bits))
            }
            _ => return Err(Failure::argument(format!("{residence} is not a residence; give ncclScalarDevice or ncclScalarHostImmediate"))),
        };
        let mut made = rank.premultiplied.lock();
        *out = BUILT_IN.len() as c_int;
        while made.contains_key(out) {
            *out += 1;
        }
        made.insert(*out, (data_type, factor));
        Ok(())
    }

    fn ncclRedOpDestroy(operator: c_int, comm: Handle) with comm => rank, {
        rank.premultiplied.lock().remove(&operator).map(drop).ok_or_else(|| unknown(operator))
    }
}
