//! What deep and flat mode need beside trampolines, and falling back to mixed mode without it.

use super::trampolines::backings;
use super::tree::Tree;
use super::{Registry, Tag, write_name};
use crate::cpython::{Frame, Python};
use crate::flat::{Copies, Verdict};
use crate::memory::{Address, Backing, Node};
use crate::problem::{Kind, Problem};
use crate::settings::{Backend, Mode, Settings};
use protocol::names::Name;

impl Registry {
    pub(super) fn prepare(&mut self, py: Python) -> Result<Backing, Problem> {
        let prepared = match self.current()?.0.flavor.mode {
            Mode::Mixed => return self.prepare_trampolines(),
            Mode::Deep => self.prepare_deep().map(|()| Backing::Image),
            Mode::Flat => self.prepare_flat(py).and_then(|()| self.prepare_trampolines()),
        };
        prepared.or_else(|problem| self.prepare_mixed_instead(problem))
    }

    fn prepare_trampolines(&mut self) -> Result<Backing, Problem> {
        let (settings, set, _) = self.current()?;
        set.memory.prepare(b"", &settings.directory)
    }

    fn prepare_deep(&mut self) -> Result<(), Problem> {
        let flavor = self.current()?.0.flavor;
        if flavor.backend == Backend::JitDump {
            return refuse("deep mode cannot work with a jitdump; use PYTHONPERFSUPPORT=1 instead");
        } else if !flavor.image {
            return refuse("deep mode needs an image; unset PERFTRAMP_IMAGE");
        }
        let marker = self.register(
            &Name::of_marker(protocol::names::Marker::MoreCallers)
                .ok_or_else(Problem::out_of_memory)?,
        )?;
        let (settings, set, _) = self.current()?;
        match &mut set.tree {
            Some(tree) => tree.try_again(),
            none => *none = Some(Tree::new(marker, &settings.directory)?),
        }
        Ok(())
    }

    fn prepare_flat(&mut self, py: Python) -> Result<(), Problem> {
        let (settings, set, _) = self.current()?;
        if settings.flavor.backend == Backend::JitDump {
            return refuse("flat mode does not use a jitdump; use PYTHONPERFSUPPORT=1 instead");
        }
        let evaluator = py.default_evaluator() as usize;
        let copies = match &mut set.copies {
            Some(copies) => copies,
            none => none.insert(Copies::new(evaluator, backings(settings.flavor))?),
        };
        copies.prepare(settings)
    }

    fn prepare_mixed_instead(&mut self, cause: Problem) -> Result<Backing, Problem> {
        self.settings = self.settings.as_ref().map(Settings::mixed);
        let backing = self.prepare_trampolines()?;
        cause.so("Using mixed mode.").note();
        Ok(backing)
    }

    /// For when deep mode has failed with `cause`.
    pub fn drop_to_mixed(&mut self, cause: Problem) -> Result<Tag, Problem> {
        self.prepare_mixed_instead(cause).and_then(|_| self.tag())
    }

    /// Deep mode's node for the chain of `caller` and then `rest`, and the size of the tree.
    pub fn node(&mut self, caller: Address, rest: Node) -> Result<(Node, usize), Problem> {
        let (settings, set, _) = self.current()?;
        Ok(set
            .tree
            .as_mut()
            .map_or((Node::NO_CALLERS, 0), |tree| (tree.node(caller, rest, settings), tree.len())))
    }

    /// Counts a call in flat mode; see [`Copies::count`]. Returns where the function runs from now on,
    /// once that is settled.
    pub fn settle(
        &mut self,
        trampoline: Address,
        frame: Frame,
        is_new: bool,
    ) -> Result<Option<Address>, Problem> {
        let (settings, set, _) = self.current()?;
        let verdict = set.copies.as_mut().map(|it| it.count(trampoline, frame, is_new, settings));
        let claim = match verdict {
            None | Some(Verdict::Wait) => return Ok(None),
            Some(Verdict::Settled(address)) => return Ok(Some(address)),
            Some(Verdict::Copy(claim)) => claim,
        };
        self.open_owed_map()?;
        let (settings, set, place) = self.current()?;
        let named = set.records().iter().rfind(|record| record.address == trampoline).copied();
        let (Some(named), Some(copies)) = (named, &mut set.copies) else { return Ok(None) };
        let shape = copies.shape();
        match copies.add(named, claim, settings) {
            Ok((copy, in_image)) => {
                write_name(place, set, copy, shape, in_image).map(|()| Some(copy.address))
            }
            Err(problem) => {
                problem.note();
                Ok(Some(trampoline))
            }
        }
    }
}

fn refuse(text: &str) -> Result<(), Problem> {
    Err(Problem::new(Kind::Setting, text))
}
