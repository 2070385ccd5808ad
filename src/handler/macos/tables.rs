//! On a Mac the handler follows frame pointers, and leaves unwind tables to the reporter.

use crate::base::{Address, Layout};
use crate::handler::walk::Reach;

pub(in crate::handler) struct Tables;

impl Tables {
    pub fn new(_reach: Reach) -> Self {
        Self
    }

    pub fn rule(&mut self, _address: Address) -> Option<Layout> {
        None
    }
}
