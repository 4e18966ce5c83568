//! The bytes of device memory, kept sparsely so that a simulated GPU can be larger than the host.

use std::sync::Arc;

pub(crate) const PAGE: usize = 64 << 10;

/// Fresh memory is not zero, so that code which counts on that is found out.
const FRESH: u8 = 0xa5;

#[derive(Clone)]
pub(crate) enum Page {
    Uniform(u8),
    /// Shared between copies until one is written.
    Bytes(Arc<[u8]>),
}

pub(crate) struct Pages {
    pages: Vec<Page>,
    len: usize,
}

/// No other access than `fill_whole_pages` may cross from one page into the next.
impl Pages {
    pub fn new(len: usize) -> Self {
        Self {
            pages: vec![Page::Uniform(FRESH); len.div_ceil(PAGE)],
            len,
        }
    }

    pub fn page(&self, offset: usize) -> &Page {
        &self.pages[offset / PAGE]
    }

    pub fn set_page(&mut self, offset: usize, page: Page) {
        self.pages[offset / PAGE] = page;
    }

    fn page_len(&self, offset: usize) -> usize {
        PAGE.min(self.len - offset / PAGE * PAGE)
    }

    fn bytes_mut(&mut self, offset: usize, len: usize) -> &mut [u8] {
        let page_len = self.page_len(offset);
        let page = &mut self.pages[offset / PAGE];
        if let Page::Uniform(byte) = *page {
            *page = Page::Bytes(vec![byte; page_len].into());
        }
        let Page::Bytes(bytes) = page else {
            unreachable!("it was just given bytes")
        };
        &mut Arc::make_mut(bytes)[offset % PAGE..][..len]
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        if bytes[1..] == bytes[..bytes.len() - 1] {
            self.fill(offset, bytes.len(), bytes[0]);
        } else if bytes.len() == self.page_len(offset) {
            self.set_page(offset, Page::Bytes(bytes.into()));
        } else {
            self.bytes_mut(offset, bytes.len()).copy_from_slice(bytes);
        }
    }

    /// Fills as many pages as lie within `len` from the start of one, and says how many bytes that is.
    pub fn fill_whole_pages(&mut self, offset: usize, len: usize, byte: u8) -> usize {
        let pages = &mut self.pages[offset / PAGE..];
        let count = pages.len().min(len / PAGE);
        pages[..count].fill(Page::Uniform(byte));
        count * PAGE
    }

    pub fn fill(&mut self, offset: usize, len: usize, byte: u8) {
        if len == self.page_len(offset) {
            self.set_page(offset, Page::Uniform(byte));
        } else if !matches!(self.page(offset), Page::Uniform(same) if *same == byte) {
            self.bytes_mut(offset, len).fill(byte);
        }
    }
}
