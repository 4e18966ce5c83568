//! gpuferry's convert kernel: its launch, and the bits that it computes.

use half::f16;

use super::arithmetic::{Combination, F32, PRODUCT, U64, element_bytes};
use super::codes::{INVALID_VALUE, Status};
use super::effects::Effect;
use super::entry::Driver;
use super::kernels::CopyKernel;
use super::recordings::{Command, Method};
use super::state::State;
use crate::model::costs;
use crate::model::memory::Memory;

const E4M3: u32 = U64 + 1;
const E5M2: u32 = U64 + 2;
const SIGN: u8 = 0x80;
const NAN: u8 = 0x7f;

const NO_FACTOR: u32 = 0;
const FACTOR_ADDRESS: u32 = 2;

/// The kernel's one argument.
#[repr(C)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
pub struct Convert {
    pub dst: u64,
    pub src: u64,
    pub row_elements: u64,
    pub rows: u64,
    pub src_pitch: u64,
    pub factor: u64,
    pub factor_kind: u32,
    pub from: u32,
    pub to: u32,
    pub unused: u32,
}

fn bytes_of(number: u32) -> u64 {
    if number > U64 {
        1
    } else {
        element_bytes(number)
    }
}

fn widen(element: u8, format: u32) -> f32 {
    let (exponent, fraction) = (i32::from(element >> 3 & 15), f32::from(element & 7) / 8.0);
    let magnitude = match exponent {
        _ if format == E5M2 => return f16::from_le_bytes([0, element]).to_f32(),
        _ if element & !SIGN == NAN => return f32::NAN,
        0 => fraction * 2_f32.powi(-6),
        _ => (1.0 + fraction) * 2_f32.powi(exponent - 7),
    };
    if element & SIGN == 0 {
        magnitude
    } else {
        -magnitude
    }
}

/// Looks for the nearest of a format's `finite` magnitudes, which are in the order of their bits.
fn narrow(value: f32, finite: &[f32]) -> u8 {
    let above = (finite.partition_point(|&known| known < value.abs())).clamp(1, finite.len() - 1);
    let middle = (finite[above - 1] + finite[above]) / 2.0;
    let is_down = value.abs() < middle || (value.abs() == middle && above % 2 == 1);
    match value.is_nan() {
        true => NAN,
        false => (above as u8 - u8::from(is_down)) | (u8::from(value.is_sign_negative()) * SIGN),
    }
}

impl Convert {
    fn row_bytes(&self) -> u64 {
        self.row_elements * bytes_of(self.from)
    }

    fn dst_bytes(&self) -> u64 {
        self.rows * self.row_elements * bytes_of(self.to)
    }

    fn row_starts(&self) -> impl Iterator<Item = u64> {
        (0..self.rows).map(|row| self.src + row * self.src_pitch)
    }

    fn factor_address(&self) -> Option<u64> {
        (self.factor_kind == FACTOR_ADDRESS).then_some(self.factor)
    }

    fn is_valid(&self) -> bool {
        let sources = self.src | self.src_pitch | self.factor_address().unwrap_or(0);
        let are_types_known = match (self.from, self.to) {
            (E4M3 | E5M2, F32) | (F32, E4M3 | E5M2) => true,
            (from, to) => from == to && from <= U64,
        };
        are_types_known
            && self.factor_kind <= FACTOR_ADDRESS
            && self.dst_bytes() > 0
            && sources.is_multiple_of(bytes_of(self.from))
            && self.dst.is_multiple_of(bytes_of(self.to))
    }

    pub(super) fn run(&self, memory: &mut Memory) {
        let mut elements = vec![0; (self.rows * self.row_bytes()) as usize];
        let rows = elements.chunks_mut(self.row_bytes() as usize);
        (self.row_starts().zip(rows)).for_each(|(start, row)| memory.read(start, row));
        let mut factor = self.factor.to_le_bytes()[..bytes_of(self.from) as usize].to_vec();
        if let Some(address) = self.factor_address() {
            memory.read(address, &mut factor);
        }
        let mut inputs = vec![elements];
        if self.factor_kind != NO_FACTOR {
            inputs.push(factor.repeat((self.rows * self.row_elements) as usize));
        }
        for input in inputs.iter_mut().filter(|_| self.from > U64) {
            let singles = input.iter().map(|&element| widen(element, self.from));
            *input = singles.flat_map(f32::to_le_bytes).collect();
        }
        let product = Combination {
            number: if self.from > U64 { F32 } else { self.from },
            reduction: PRODUCT,
            divisor: 1,
            takes_partial: false,
            gives_partial: false,
        };
        let mut result = product.of(&inputs);
        if self.to > U64 {
            let all = (0..NAN).map(|element| widen(element, self.to));
            let finite = Vec::from_iter(all.filter(|value| value.is_finite()));
            let singles = result.chunks(4).map(bytemuck::pod_read_unaligned);
            result = singles.map(|single| narrow(single, &finite)).collect();
        }
        memory.write(self.dst, &result);
    }
}

impl Driver {
    pub fn launch_convert(&self, kernel: u64, convert: &Convert, stream: u64) -> Status {
        let (mut state, stream) = self.begin_launch(kernel, CopyKernel::Convert, stream)?;
        if !convert.is_valid() {
            return state.misuse(
                INVALID_VALUE,
                "the convert kernel was given a bad count, type or alignment",
            );
        }
        state.submit(stream, Command::Convert(Box::new(*convert)))
    }
}

impl State {
    /// It is timed as a copy of its result within the GPU.
    pub(super) fn convert(&mut self, stream: usize, convert: Box<Convert>) -> Status {
        let (gpu, written) = (self.streams[stream].gpu, (convert.dst, convert.dst_bytes()));
        let factor = (convert.factor_address()).map(|address| (address, bytes_of(convert.from)));
        let rows = (convert.row_starts()).map(|start| (start, convert.row_bytes()));
        let read = Vec::from_iter(rows.chain(factor));
        for &(address, len) in read.iter().chain([&written]) {
            let home = self.home_of(address, len)?;
            if !self.maps(gpu, home) {
                return self.unmapped(Method::Kernel);
            }
        }
        self.make_room(stream)?;
        let access = self.next_access(stream, "a kernel");
        self.touch_all(read.into_iter(), false, access);
        self.touch(written.0, written.1, true, Some(access));
        let effect = match self.moves_bytes() {
            true => Effect::Convert(convert),
            false => Effect::Nothing,
        };
        let route = self.route_within(gpu, written.1, costs::COPY_STARTUP * costs::LAUNCH_FACTOR);
        self.queue_transit(stream, route, written.1 as f64, |_| effect);
        Ok(())
    }
}
