//! Memory that several threads use at once, as GPUs do.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::rank_program::WIDE_BYTES;

/// Zeros at an address that is aligned for the kernel's widest access.
pub struct Memory {
    words: Box<[AtomicU64]>,
    pub address: u64,
    bytes: u64,
}

impl Memory {
    pub fn new(bytes: usize) -> Self {
        let words: Box<[_]> = (0..bytes / 8 + 2).map(|_| AtomicU64::new(0)).collect();
        Self {
            address: (words.as_ptr() as u64).next_multiple_of(WIDE_BYTES as u64),
            words,
            bytes: bytes as u64,
        }
    }

    /// Whether an access lies within this memory, and is aligned to its size.
    pub fn allows(&self, address: u64, bytes: u32) -> bool {
        let (bytes, end) = (u64::from(bytes), self.address + self.bytes);
        address.is_multiple_of(bytes) && (self.address..=end - bytes).contains(&address)
    }

    /// The word of an access of up to 8 bytes, and the position and mask of its bits.
    fn field(&self, address: u64, bytes: u32) -> (&AtomicU64, u64, u64) {
        let word = &self.words[(address - self.words.as_ptr() as u64) as usize / 8];
        let shift = address % 8 * 8;
        (word, shift, u64::MAX >> (64 - 8 * bytes) << shift)
    }

    pub fn load(&self, address: u64, bytes: u32) -> u64 {
        let (word, shift, mask) = self.field(address, bytes);
        (word.load(SeqCst) & mask) >> shift
    }

    pub fn store(&self, address: u64, bytes: u32, value: u64) {
        let (word, shift, mask) = self.field(address, bytes);
        let replace = |old| Some(old & !mask | value << shift & mask);
        word.fetch_update(SeqCst, SeqCst, replace).unwrap();
    }
}

/// A caller's buffer, between bytes that the kernel must leave alone.
pub struct Buffer {
    memory: Memory,
    pub address: u64,
    pub bytes: usize,
}

const MARGIN: usize = 2 * WIDE_BYTES;
const UNTOUCHED: u8 = 0x5a;

impl Buffer {
    pub fn new(contents: &[u8], misalignment: usize) -> Self {
        let memory = Memory::new(MARGIN + misalignment + contents.len() + MARGIN);
        for offset in 0..memory.bytes {
            memory.store(memory.address + offset, 1, UNTOUCHED.into());
        }
        let buffer = Self {
            address: memory.address + (MARGIN + misalignment) as u64,
            bytes: contents.len(),
            memory,
        };
        buffer.write(contents);
        buffer
    }

    pub fn write(&self, contents: &[u8]) {
        assert_eq!(contents.len(), self.bytes);
        for (address, &byte) in (self.address..).zip(contents) {
            self.memory.store(address, 1, byte.into());
        }
    }

    /// Also checks the margins.
    pub fn read(&self) -> Vec<u8> {
        let Memory { address, bytes, .. } = self.memory;
        let byte_at = |address| self.memory.load(address, 1) as u8;
        let mut margins: Vec<u8> = (address..address + bytes).map(byte_at).collect();
        let start = (self.address - address) as usize;
        let contents = margins.drain(start..start + self.bytes).collect();
        assert!(
            margins.iter().all(|&byte| byte == UNTOUCHED),
            "the kernel wrote outside a buffer"
        );
        contents
    }
}
