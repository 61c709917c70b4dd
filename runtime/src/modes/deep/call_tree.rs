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
//! Only callers have nodes, so a function that calls nothing needs none. Once the tree cannot grow, every
//! new chain gets the node of a marker: a missing caller is better than a wrong one.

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
    more_callers_marker: Node,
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
        if self.more_callers_marker == Node::NO_CALLERS {
            self.more_callers_marker = self.write_node(marker, Node::NO_CALLERS, directory)?;
        }
        Ok(())
    }

    /// The node for `caller` followed by `rest`.
    pub fn node(&mut self, caller: CodeAddress, rest: Node, settings: &Settings) -> Node {
        if let Some(node) = self.nodes.find(caller, rest) {
            return node;
        } else if self.has_failed {
            return self.more_callers_marker;
        }
        self.add(caller, rest, settings).unwrap_or_else(|problem| {
            problem.with_consequence("New call paths end in py::<more callers>.").record();
            self.has_failed = true;
            self.more_callers_marker
        })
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
        let limit = settings.max_nodes;
        if self.len() >= limit as usize {
            let text = format!(
                "{limit} call paths have been stored; raise PERFTRAMP_MAX_NODES to keep more"
            );
            return Err(Problem::new(Kind::Setting, text).with_topic(Topic::NodeLimit));
        }
        self.nodes.reserve_one().ok_or_else(Problem::out_of_memory)?;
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
