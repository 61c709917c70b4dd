//! The cache of call sites. It maps a location in a caller's code, and that caller's own callers, to the
//! node that its callees get. The callee is not part of the key, so the number of callees does not matter.
//!
//! It is a hash table with linear probing, at most half full, which the fast path reads in place. Code
//! that is compiled again and again adds call sites without end, but no nodes. So the table is emptied
//! when it would grow out of proportion to the call tree.

use super::call_tree::Node;
use crate::arch::fast_path::CallSite;

const MIN_ENTRIES: usize = 1 << 10;
const ENTRIES_PER_NODE: usize = 8;
/// The size to which it may grow however small the call tree is.
const ENTRIES_ALWAYS_ALLOWED: usize = 1 << 14;

#[derive(Default)]
pub struct CallSites {
    entries: Vec<CallSite>,
    used: usize,
}

impl CallSites {
    pub fn find(&mut self, location: u64, callers: Node) -> Option<Node> {
        self.probe(location, callers.0)
            .filter(|site| site.location != 0)
            .map(|site| Node(site.node))
    }

    pub fn insert(&mut self, location: u64, callers: Node, node: Node, nodes_in_tree: usize) {
        if self.used >= self.entries.len() / 2 {
            self.grow_or_clear(nodes_in_tree);
        }
        self.store(CallSite { location, callers: callers.0, node: node.0 });
        self.publish();
    }

    pub fn clear_and_publish(&mut self) {
        *self = Self::default();
        self.publish();
    }

    /// The entry with this key, or the empty one where it belongs. The hook searches in the same way.
    fn probe(&mut self, location: u64, callers: usize) -> Option<&mut CallSite> {
        let first = CallSite::first_index(location, callers).checked_rem(self.entries.len())?;
        let (before, after) = self.entries.split_at_mut(first);
        let mut entries = after.iter_mut().chain(before);
        entries
            .find(|site| site.location == 0 || (site.location, site.callers) == (location, callers))
    }

    fn store(&mut self, site: CallSite) {
        if let Some(entry) = self.probe(site.location, site.callers) {
            let was_empty = std::mem::replace(entry, site).location == 0;
            self.used += usize::from(was_empty);
        }
    }

    fn grow_or_clear(&mut self, nodes_in_tree: usize) {
        let (size, mut larger) = ((self.entries.len() * 2).max(MIN_ENTRIES), Vec::new());
        self.used = 0;
        if size > (nodes_in_tree * ENTRIES_PER_NODE).max(ENTRIES_ALWAYS_ALLOWED)
            || larger.try_reserve_exact(size).is_err()
        {
            return self.entries.fill(CallSite::default());
        }
        larger.resize(size, CallSite::default());
        let old = std::mem::replace(&mut self.entries, larger);
        old.into_iter().filter(|site| site.location != 0).for_each(|site| self.store(site));
    }

    fn publish(&self) {
        // SAFETY: `insert` keeps the size a power of two, and half the entries unused. Both methods that
        // free a table publish the new one, and the registry never drops a mode.
        unsafe { CallSite::publish(&self.entries) }
    }
}
