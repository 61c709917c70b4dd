//! The call tree, which has one node for each distinct chain of callers.
//!
//! ```text
//!     the stack                       the call tree, in a file
//!     _PyEval_EvalFrameDefault
//!     py::leaf   [node] ------------> [in py::Cart.total | next] -> [in py::<module> | 0]
//!     ...perf need not copy this...
//! ```
//!
//! When an unwind rule reads an address outside perf's copy of the stack, perf reads the file that was
//! mapped there, as it is at report time. So a node never changes, and each file stays mapped for good.
//! We never read that mapping, so it costs no memory.
//!
//! Only callers have nodes, so a function that calls nothing needs none. A new chain that the tree does not
//! [admit](super::admission) gets the node of a marker: a missing caller is better than a wrong one.

use std::path::{Path, PathBuf};

use elf_image::Storage;
use protocol::call_tree::{MAGIC, NODE_SIZE, encode_node};

use super::node_index::{Node, NodeIndex};
use crate::problem::{Kind, Problem, Topic};
use crate::settings::Settings;
use crate::sinks::CodeAddress;
use crate::sys::MappedFile;

/// Files grow fourfold from the first to the largest.
const FIRST_FILE_BYTES: usize = 64 << 10;
const LARGEST_FILE_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct CallTree {
    /// Every file that is mapped, including those inherited through a fork.
    pub files: Vec<PathBuf>,
    open: Option<OpenFile>,
    nodes: NodeIndex,
    /// The two nodes of the `<more callers>` marker, which [`admission`](super::admission) explains.
    pub watched: Node,
    pub settled: Node,
    has_refused_a_node: bool,
    /// Set when adding a node has failed, so that it is not tried again until the next activation.
    has_failed: bool,
}

struct OpenFile {
    file: MappedFile,
    size: usize,
    used: usize,
}

impl CallTree {
    /// `marker` is the trampoline that stands for the callers that the tree has no room for.
    pub fn prepare(&mut self, marker: CodeAddress, directory: &Path) -> Result<(), Problem> {
        self.has_failed = false;
        if self.settled == Node::NO_CALLERS {
            self.watched = self.write_node(marker, Node::NO_CALLERS, directory)?;
            self.settled = self.write_node(marker, Node::NO_CALLERS, directory)?;
        }
        Ok(())
    }

    pub fn is_marker(&self, node: Node) -> bool {
        node == self.watched || node == self.settled
    }

    /// The node for `caller` followed by `rest`, or the settled marker if the tree cannot grow. `None` if the node
    /// would come from the reserve, and its path is not known to be hot.
    pub fn node(
        &mut self,
        caller: CodeAddress,
        rest: Node,
        is_hot: bool,
        settings: &Settings,
    ) -> Option<Node> {
        if let Some(node) = self.nodes.find(caller, rest) {
            return Some(node);
        }
        if self.has_failed {
            return Some(self.settled);
        }
        if !is_hot && settings.node_quota().is_in_reserve(self.len()) {
            if !std::mem::replace(&mut self.has_refused_a_node, true) {
                let consequence = "New call paths end in py::<more callers> until they prove hot.";
                self.no_room().with_consequence(consequence).record();
            }
            return None;
        }

        match self.add(caller, rest, settings) {
            Ok(node) => Some(node),
            Err(problem) => {
                problem.with_consequence("New call paths end in py::<more callers>.").record();
                self.has_failed = true;
                Some(self.settled)
            }
        }
    }

    fn no_room(&self) -> Problem {
        let count = self.len();
        let text =
            format!("{count} call paths have been stored; raise PERFTRAMP_MAX_NODES to keep more");
        Problem::new(Kind::Setting, text).with_topic(Topic::NodeLimit)
    }

    /// Leaves the rest of the current file unused.
    pub fn abandon_file(&mut self) {
        self.open = None;
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    fn add(
        &mut self,
        caller: CodeAddress,
        rest: Node,
        settings: &Settings,
    ) -> Result<Node, Problem> {
        if self.len() >= settings.node_quota().limit {
            return Err(self.no_room());
        }
        if !self.nodes.reserve_one() {
            return Err(Problem::out_of_memory());
        }
        let node = self.write_node(caller, rest, &settings.directory)?;
        self.nodes.insert(caller, rest, node);
        Ok(node)
    }

    fn write_node(
        &mut self,
        caller: CodeAddress,
        rest: Node,
        directory: &Path,
    ) -> Result<Node, Problem> {
        let OpenFile { file, used, .. } = match &mut self.open {
            Some(open) if open.used < open.size => open,
            open => {
                let size = open
                    .as_ref()
                    .map_or(FIRST_FILE_BYTES, |full| full.size * 4)
                    .min(LARGEST_FILE_BYTES);
                let file = MappedFile::create_call_tree(directory, MAGIC, size as u64)
                    .map_err(|error| Problem::file("create a call tree in", directory, &error))?;
                self.files.push(file.path.clone());
                open.insert(OpenFile { file, size, used: MAGIC.len() })
            }
        };
        let stored = file.store(*used as u64, encode_node(caller.0, rest.0).as_flattened());
        stored.map_err(|error| Problem::file("write", &file.path, &error))?;
        *used += NODE_SIZE;
        Ok(Node(file.start + *used - NODE_SIZE))
    }
}
