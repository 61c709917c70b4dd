//! Deep mode's tree: one node for each distinct chain of callers.
//!
//! ```text
//!     the stack                       the tree, in a file
//!     _PyEval_EvalFrameDefault
//!     py::leaf   [node] ------------> [in py::Cart.total | next] -> [in py::<module> | 0]
//!     ...perf need not copy this...
//! ```
//!
//! Only callers have nodes, so a function that calls nothing costs none. Once the tree may not or cannot
//! grow, every new chain is the one marker node: a missing caller is better than a wrong one.

use std::path::{Path, PathBuf};

use hashbrown::HashMap;

use crate::memory::{Address, Node, NodeMemory};
use crate::problem::{Kind, Problem, Topic};
use crate::settings::Settings;

const CUT_SHORT: &str = "New call paths end in py::<more callers>.";

pub struct Tree {
    memory: NodeMemory,
    nodes: HashMap<(Address, Node), Node>,
    marker: Node,
    /// Set when adding a node has failed, so that it is not tried at every call.
    stuck: bool,
}

impl Tree {
    /// `marker` is the trampoline that names the end of a chain that was cut short.
    pub fn new(marker: Address, directory: &Path) -> Result<Self, Problem> {
        let mut memory = NodeMemory::default();
        let marker = memory.add(marker, Node::NO_CALLERS, directory)?;
        Ok(Self { memory, nodes: HashMap::new(), marker, stuck: false })
    }

    /// The chain of `caller` and then `rest`.
    pub fn node(&mut self, caller: Address, rest: Node, settings: &Settings) -> Node {
        if let Some(&node) = self.nodes.get(&(caller, rest)) {
            return node;
        } else if self.stuck {
            return self.marker;
        }
        self.add(caller, rest, settings).unwrap_or_else(|problem| {
            problem.so(CUT_SHORT).note();
            self.stuck = true;
            self.marker
        })
    }

    fn add(&mut self, caller: Address, rest: Node, settings: &Settings) -> Result<Node, Problem> {
        let limit = settings.max_nodes;
        if self.len() >= limit as usize {
            let text =
                format!("{limit} call paths are on record; raise PERFTRAMP_MAX_NODES to keep more");
            return Err(Problem::new(Kind::Setting, text).about(Topic::NodeLimit));
        }
        self.nodes.try_reserve(1).map_err(|_| Problem::out_of_memory())?;
        let node = self.memory.add(caller, rest, &settings.directory)?;
        self.nodes.insert((caller, rest), node);
        Ok(node)
    }

    pub fn try_again(&mut self) {
        self.stuck = false;
    }

    pub fn start_afresh(&mut self) {
        self.memory.start_afresh();
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn files(&self) -> &[PathBuf] {
        &self.memory.files
    }
}
