//! Holds the storage of a call's input tensors.

use std::collections::BTreeMap;

use candle_core::{Storage, StorageRef, Tensor};

/// Read locks on the storage of some tensors.
///
/// Views share a lock, and a second read of it would deadlock behind a waiting writer. So each is
/// taken once, and in the order of their addresses.
pub struct Inputs<'a> {
    /// For each tensor, where its storage is.
    addresses: Vec<usize>,
    locks: BTreeMap<usize, StorageRef<'a>>,
}

impl<'a> Inputs<'a> {
    pub fn lock(tensors: impl IntoIterator<Item = &'a Tensor>) -> Self {
        let mut addresses = Vec::new();
        let mut distinct = BTreeMap::new();
        for tensor in tensors {
            let (storage, _) = tensor.storage_and_layout();
            let address = std::ptr::from_ref::<Storage>(&storage).addr();
            addresses.push(address);
            distinct.insert(address, tensor);
        }
        let mut locks = BTreeMap::new();
        for (address, tensor) in distinct {
            locks.insert(address, tensor.storage_and_layout().0);
        }
        Self { addresses, locks }
    }

    /// That of the tensor at this place in the list.
    pub fn storage(&self, index: usize) -> &Storage {
        &self.locks[&self.addresses[index]]
    }
}
