//! The interface between a workload, which says what each request holds, and the schedule, which times them.

use super::draw::Draw;
use super::request::Content;

/// Gives a workload's next request each time that it is called.
pub(super) type Source = Box<dyn FnMut(&mut Draw) -> Draft>;

/// A request that has no arrival time yet.
pub(super) struct Draft {
    pub content: Content,
    pub tenant: &'static str,
    pub adapter: Option<usize>,
}

impl From<Content> for Draft {
    fn from(content: Content) -> Self {
        Self { content, tenant: "default", adapter: None }
    }
}
