//! A random program's collectives.

use gpuferry::half::{bf16, f16};
use gpuferry::{Collective, Ferry, Result, Route};

use super::{Modelled, Program, expect};
use crate::support::collectives::*;
use crate::support::reductions::Element;

impl Program {
    pub(super) fn collective(&mut self, dst: &mut Modelled) -> Result<()> {
        let ferry = self.handle(|_, _| vec![Route::Staged, Route::Nccl, Route::Multipath])?;
        let mut gpus = random_members(&mut self.random, &ferry);
        gpus.truncate(4);
        match self.random.u8(..6) {
            0 => self.of_new_buffers::<f32>(&ferry, &gpus),
            1 => self.of_new_buffers::<f16>(&ferry, &gpus),
            2 => self.of_new_buffers::<bf16>(&ferry, &gpus),
            3 => self.of_new_buffers::<i32>(&ferry, &gpus),
            _ => self.gather_into(&ferry, dst),
        }
    }

    fn of_new_buffers<T: Element>(&mut self, ferry: &Ferry, gpus: &[usize]) -> Result<()> {
        let longest = self.random.choice([9, 900, 9000]).unwrap();
        let case = Case::<T>::random(&mut self.random, gpus, longest);
        let (receipt, outputs) = case.queue(ferry)?;
        if self.random.u8(..5) > 0 && self.settle(Ok(receipt)) {
            self.record.bytes_compared += case.check(&self.ferry, &outputs)? as u64;
            self.record.collectives += 1;
        }
        Ok(())
    }

    /// From the program's other buffers, which may have work in flight.
    fn gather_into(&mut self, ferry: &Ferry, dst: &mut Modelled) -> Result<()> {
        let mut inputs: Vec<Modelled> = Vec::new();
        for _ in 0..3 {
            let input = self.take()?;
            if inputs
                .iter()
                .all(|other| other.buffer.gpu() != input.buffer.gpu())
            {
                inputs.push(input);
            }
        }
        let (mut views, mut gathered) = (Vec::new(), Vec::new());
        for input in &inputs {
            let len = input.bytes.len().min(dst.bytes.len() / 3);
            let read = self.range(input.bytes.len(), len);
            views.push(input.buffer.view(read.clone())?);
            gathered.extend(&input.bytes[read]);
        }
        let write = self.range(dst.bytes.len(), gathered.len());
        let mut output = [dst.buffer.view_mut(write.clone())?];
        let receipt =
            self.between_gpus(|| ferry.collective(&Collective::gather(), &views, &mut output));
        let succeeded = self.settle(receipt);
        expect(&mut dst.bytes[write], &gathered, succeeded);
        self.buffers.extend(inputs);
        Ok(())
    }
}
