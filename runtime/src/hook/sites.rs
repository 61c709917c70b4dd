//! Deep mode's cache of call sites: from a place in a caller's code, and that caller's own callers, to
//! the node that its callees get. The callee is no part of the key, so their number does not matter.
//!
//! It is a hash table with linear probing, at most half full, which the hook's fast path reads in
//! place. It only saves time, so it is emptied rather than grown past what the tree
//! calls for: code that is compiled again and again brings new sites without end, but no new nodes.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use crate::memory::Node;

const FEWEST_SITES: usize = 1 << 10;
const SITES_PER_NODE: usize = 8;
/// What it may grow to however small the tree is.
const ALWAYS_ALLOWED: usize = 1 << 14;
/// Odd, with well-mixed bits: 2^64 divided by the golden ratio.
pub static SITE_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

#[derive(Clone, Copy, Default)]
#[repr(C, align(32))]
pub struct Site {
    /// The caller's identity, exclusive-or its position. Zero if the entry is empty.
    pub place: u64,
    pub callers: usize,
    pub node: usize,
}

/// Where the fast path finds the table.
#[repr(C)]
pub struct Sites {
    pub start: AtomicUsize,
    /// Reduces a byte offset to one of an entry.
    pub mask: AtomicUsize,
}

/// What the fast path reads while there is no table.
static EMPTY: Site = Site { place: 0, callers: 0, node: 0 };
pub static SITES: Sites = Sites { start: AtomicUsize::new(0), mask: AtomicUsize::new(0) };
static TABLE: Mutex<Table> = Mutex::new(Table { sites: Vec::new(), used: 0 });

struct Table {
    sites: Vec<Site>,
    used: usize,
}

impl Table {
    /// The entry with this key, or the empty one where it belongs. The hook does the same.
    fn probe(&mut self, place: u64, callers: usize) -> Option<&mut Site> {
        let hash = place.wrapping_add(callers as u64 * 4).wrapping_mul(SITE_MULTIPLIER) >> 32;
        let first = (hash as usize / size_of::<Site>()).checked_rem(self.sites.len())?;
        let (before, after) = self.sites.split_at_mut(first);
        after
            .iter_mut()
            .chain(before)
            .find(|site| site.place == 0 || (site.place, site.callers) == (place, callers))
    }

    fn insert(&mut self, site: Site) {
        if let Some(entry) = self.probe(site.place, site.callers) {
            let was_empty = std::mem::replace(entry, site).place == 0;
            self.used += usize::from(was_empty);
        }
    }

    fn make_room(&mut self, nodes: usize) {
        let (size, mut larger) = ((self.sites.len() * 2).max(FEWEST_SITES), Vec::new());
        self.used = 0;
        if size > (nodes * SITES_PER_NODE).max(ALWAYS_ALLOWED)
            || larger.try_reserve_exact(size).is_err()
        {
            return self.sites.fill(Site::default());
        }
        larger.resize(size, Site::default());
        let old = std::mem::replace(&mut self.sites, larger);
        old.into_iter().filter(|site| site.place != 0).for_each(|site| self.insert(site));
    }

    fn publish(&self) {
        SITES.start.store(
            std::ptr::from_ref(self.sites.first().unwrap_or(&EMPTY)).expose_provenance(),
            Relaxed,
        );
        SITES.mask.store(self.sites.len().saturating_sub(1) * size_of::<Site>(), Relaxed);
    }
}

pub fn find(place: u64, callers: Node) -> Option<Node> {
    TABLE
        .try_lock()?
        .probe(place, callers.0)
        .filter(|site| site.place != 0)
        .map(|site| Node(site.node))
}

/// `nodes` is the size of the tree.
pub fn insert(place: u64, callers: Node, node: Node, nodes: usize) {
    if let Some(mut table) = TABLE.try_lock() {
        if table.used >= table.sites.len() / 2 {
            table.make_room(nodes);
        }
        table.insert(Site { place, callers: callers.0, node: node.0 });
        table.publish();
    }
}

/// Call this before the gate opens for deep mode.
pub fn forget_all() {
    if let Some(mut table) = TABLE.try_lock() {
        *table = Table { sites: Vec::new(), used: 0 };
        table.publish();
    }
}
