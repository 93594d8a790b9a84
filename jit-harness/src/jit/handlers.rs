//! The exception handlers of a program.

use std::collections::HashMap;

/// One arm of a `try_call`.
pub(super) struct Handler {
    /// `None` catches every tag.
    pub tag: Option<u32>,
    pub address: usize,
    /// How far below the frame pointer the handler expects the stack pointer.
    pub frame_size: usize,
}

/// The handlers of each `try_call`, by its return address, in order of precedence.
#[derive(Default)]
pub(super) struct Handlers(pub HashMap<usize, Vec<Handler>>);

impl Handlers {
    pub fn find(&self, return_address: usize, tag: u32) -> Option<&Handler> {
        let mut handlers = self.0.get(&return_address)?.iter();
        handlers.find(|handler| handler.tag.is_none_or(|caught| caught == tag))
    }
}
