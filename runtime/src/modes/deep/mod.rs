//! Deep mode: each trampoline keeps a node of the [call tree](call_tree) on the stack, and perf reads the
//! callers from there. For the innermost few it may use the stack instead, as [`unwinding`] explains.
//!
//! The fast path finds a call's node with two lookups, in the tables of [`running`] frames and of
//! [`call_sites`]. When either misses, this file finds the callers in the interpreter's chain of frames.

mod admission;
#[expect(unsafe_code)]
mod awaiters;
mod call_sites;
mod call_tree;
pub mod greenlets;
mod node_index;
mod pending;
pub mod running;
mod stack_search;
#[expect(unsafe_code)]
mod started_throw;
mod unwinding;

use std::path::PathBuf;

use protocol::names::{Marker, Name};
use protocol::settings::Backend;

use self::admission::{Admission, Usage, Verdict};
use self::awaiters::{DirectThrows, Resumption, Throw, Thrower};
use self::call_sites::CallSites;
use self::call_tree::CallTree;
use self::node_index::Node;
use self::running::NO_ALLOWANCE;
pub use self::started_throw::StartedThrow;
use self::unwinding::Unwinding;
use super::{Call, Counts, HookOrder, Mode};
use crate::arch::fast_path::{FastPath, Target};
use crate::arch::{self, Trampoline};
use crate::code_memory::Backing;
use crate::cpython::{Code, Frame};
use crate::naming::NamingError::SkipCall;
use crate::naming::{Namer, NamingError};
use crate::problem::{Kind, Problem};
use crate::settings::{NamingOptions, Settings};
use crate::sinks::CodeAddress;

#[derive(Default)]
pub struct Deep {
    tree: CallTree,
    admission: Admission,
    call_sites: CallSites,
    direct_throws: DirectThrows,
    unwinding: Unwinding,
}

impl Mode for Deep {
    fn target(&mut self, namer: &mut Namer, call: Call) -> Result<Target, NamingError> {
        if !running::update_this_thread(call.frame) {
            return Err(SkipCall);
        }
        let address = namer.trampoline_for(call.code)?.0;
        let tag = namer.trampolines.tag;

        let resumption = awaiters::find(namer.py, tag, call, &mut self.direct_throws);
        let has_awaiters = !matches!(resumption, Resumption::Direct);
        let callers = match resumption {
            Resumption::Direct => {
                self.chain_from(namer, call.frame.caller_before_start(), call.order)?
            }
            Resumption::LaterInThrow(callers) => callers,
            Resumption::FirstInThrow(throw) => self.chain_of_throw(namer, throw, call.order)?,
        };

        let choice = self.unwinding.choose(namer.settings, call, has_awaiters);
        let running = running::insert(call.frame, tag, callers, choice.floor).ok_or(SkipCall)?;
        Ok(Target { address, callers: choice.flagged(callers), running })
    }

    fn marker_target(
        &mut self,
        namer: &mut Namer,
        marker: CodeAddress,
        frame: Frame,
        order: HookOrder,
    ) -> Result<Target, NamingError> {
        if !running::update_this_thread(frame) {
            return Err(SkipCall);
        }
        let callers = self.chain_from(namer, frame.caller_before_start(), order)?.0;
        let running = running::insert_with_marker(frame, callers).ok_or(SkipCall)?;
        Ok(Target { address: marker.0, callers, running })
    }

    fn fast_path(&self, namer: &Namer, _: HookOrder) -> FastPath {
        FastPath::JumpWithCallers {
            tag: namer.trampolines.tag,
            position_mask: position_mask(namer),
            running_frames: running::table_address(namer.py),
            allowance: self.unwinding.allowance(namer.settings),
        }
    }

    fn trampoline(&self) -> Trampoline {
        arch::deep_trampoline(self.unwinding.tree_switch())
    }

    /// Only an image can give perf the rules that lead into the call tree.
    fn backings(&self, _: NamingOptions) -> &'static [Backing] {
        &[Backing::Image]
    }

    fn can_fall_back_to_mixed(&self) -> bool {
        true
    }

    fn prepare(&mut self, namer: &mut Namer) -> Result<(), Problem> {
        let refuse = |text| Err(Problem::new(Kind::Setting, text));
        if namer.settings.options.backend == Backend::JitDump {
            return refuse("deep mode cannot work with a jitdump; use PYTHONPERFSUPPORT=1 instead");
        } else if !namer.settings.options.image {
            return refuse("deep mode needs to write an ELF image; unset PERFTRAMP_IMAGE");
        }
        let marker = Name::of_marker(Marker::MoreCallers).ok_or_else(Problem::out_of_memory)?;
        self.tree.prepare(namer.trampoline_ignoring_limit(&marker)?, &namer.settings.directory)?;
        let new_file = self.unwinding.prepare(&namer.settings.directory)?;
        self.tree.files.extend(new_file);
        started_throw::watch(namer.py);
        started_throw::forget_all();
        self.call_sites.clear();
        running::on_activation();
        Ok(())
    }

    fn on_resumed(&mut self) {
        running::on_resumption();
        started_throw::forget_all();
    }

    fn on_forked(&mut self) {
        self.tree.abandon_file();
    }

    fn files(&self) -> &[PathBuf] {
        &self.tree.files
    }

    fn counts(&self) -> Counts {
        Counts { nodes: self.tree.len(), ..Counts::default() }
    }
}

impl Deep {
    /// The node for the awaiters of `throw` and for their callers. Each awaiter's own is kept, because the
    /// throw may go on to resume them all.
    ///
    /// None of these nodes is the watched one. A path that ends in that is later rebuilt from the interpreter's chain
    /// of frames, which lacks the awaiters. Each throw takes the slow path, so its path is judged here instead.
    fn chain_of_throw(
        &mut self,
        namer: &mut Namer,
        throw: Throw,
        order: HookOrder,
    ) -> Result<Node, NamingError> {
        let (mut callers, thrower) = match throw.thrower {
            Thrower::Known(thrower) => (self.chain_from(namer, thrower, order)?, thrower),
            Thrower::Unknown => (self.unknown_callers(namer)?, None),
        };
        if let Some(thrower) = thrower {
            running::set_has_thrown(thrower);
        }
        if callers == self.tree.watched {
            callers = self.tree.settled;
        }

        if let Some(slot) = throw.slot {
            pending::start_throw(slot);
        }
        let mut is_hot = false;
        for awaiter in throw.awaiters.into_iter().rev() {
            if let Some(slot) = throw.slot {
                pending::push(awaiter, callers, slot);
            }

            let node = self.prepend(namer, awaiter, callers)?;
            if node != self.tree.watched {
                callers = node;
                continue;
            }
            is_hot =
                is_hot || matches!(self.judge(namer, thrower.unwrap_or(awaiter)), Verdict::Admit);
            let admitted =
                if is_hot { self.node_for(namer, awaiter, callers, true)? } else { None };
            callers = admitted.unwrap_or(self.tree.settled);
        }
        Ok(callers)
    }

    /// A chain of one marker, which stands for callers that the interpreter has hidden.
    fn unknown_callers(&mut self, namer: &mut Namer) -> Result<Node, NamingError> {
        let marker =
            namer.trampoline_named(&Name::of_marker(Marker::UnknownCallers).ok_or(SkipCall)?)?;
        let node = self.tree.node(marker, Node::NO_CALLERS, true, namer.settings);
        Ok(node.unwrap_or(self.tree.settled))
    }

    /// The node for `innermost` and its callers. The walk up stops at the first frame that has an entry.
    fn chain_from(
        &mut self,
        namer: &mut Namer,
        innermost: Option<Frame>,
        order: HookOrder,
    ) -> Result<Node, NamingError> {
        let mut without_entry = Vec::new();
        let mut node = Node::NO_CALLERS;
        for frame in std::iter::successors(innermost, |frame| frame.caller()) {
            if let Some(callers) = running::callers_of(frame) {
                node = self.prepend(namer, frame, callers)?;
                break;
            }
            without_entry.try_reserve(1).map_err(|_| SkipCall)?;
            without_entry.push(frame);
            if frame.hides_its_callers() {
                node = self.unknown_callers(namer)?;
            }
        }
        for frame in without_entry.into_iter().rev() {
            let callers = node;
            node = self.prepend(namer, frame, callers)?;
            // A tool whose hook comes before ours may run any frame without us.
            if order.is_first && running::has_started_before_hook(frame) {
                running::insert(frame, namer.trampolines.tag, callers, NO_ALLOWANCE);
            }
        }
        match innermost {
            Some(caller) if node == self.tree.watched => self.judge_path(namer, caller),
            _ => Ok(node),
        }
    }

    /// The node for a call from `caller`, whose path the call tree has not admitted so far.
    fn judge_path(&mut self, namer: &mut Namer, caller: Frame) -> Result<Node, NamingError> {
        match self.judge(namer, caller) {
            Verdict::Admit => self.admit_path(namer, caller),
            Verdict::Watch => Ok(self.tree.watched),
            Verdict::Settle => Ok(self.tree.settled),
        }
    }

    fn judge(&mut self, namer: &Namer, caller: Frame) -> Verdict {
        let nodes = Usage { quota: namer.settings.node_quota(), used: self.tree.len() };
        let names = Usage { quota: namer.settings.name_quota(), used: namer.names_in_use() };
        self.admission.judge(caller, position_mask(namer), [nodes, names])
    }

    /// Makes the nodes for `innermost` and its callers. Those of them that had a marker get their real callers.
    fn admit_path(&mut self, namer: &mut Namer, innermost: Frame) -> Result<Node, NamingError> {
        let mut frames = Vec::new();
        let mut node = Node::NO_CALLERS;
        for frame in innermost.with_callers() {
            frames.try_reserve(1).map_err(|_| SkipCall)?;
            frames.push(frame);
            if let Some(callers) = running::callers_of(frame)
                && !self.tree.is_marker(callers)
            {
                node = callers;
                break;
            }
            if frame.hides_its_callers() {
                node = self.unknown_callers(namer)?;
            }
        }

        for frame in frames.into_iter().rev() {
            running::replace_callers(frame, node);
            node = self.node_for(namer, frame, node, true)?.unwrap_or(self.tree.settled);
        }
        Ok(node)
    }

    /// The node for `frame`, at its current instruction, followed by `callers`.
    fn prepend(
        &mut self,
        namer: &mut Namer,
        frame: Frame,
        callers: Node,
    ) -> Result<Node, NamingError> {
        if callers == self.tree.watched {
            return Ok(callers);
        }
        let code = frame.code().ok_or(SkipCall)?;
        let tag = namer.trampolines.tag;
        let position = u64::from(frame.position() & position_mask(namer));
        let location = || running::identity(code, tag).map(|identity| identity ^ position);
        if let Some(node) = location().and_then(|location| self.call_sites.find(location, callers))
        {
            return Ok(node);
        }
        let Some(node) = self.node_for(namer, frame, callers, false)? else {
            self.admission.start_watching();
            return Ok(self.tree.watched);
        };
        if let Some(location) = location() {
            self.call_sites.insert(location, callers, node, self.tree.len());
        }
        Ok(node)
    }

    /// As [`Self::prepend`], without the cache. `None` if the path must first prove hot.
    fn node_for(
        &mut self,
        namer: &mut Namer,
        frame: Frame,
        callers: Node,
        is_hot: bool,
    ) -> Result<Option<Node>, NamingError> {
        if callers == self.tree.settled || is_left_out(namer.settings, frame) {
            return Ok(Some(callers));
        }
        let Some(trampoline) = namer.trampoline_for_caller(frame, is_hot)? else { return Ok(None) };
        Ok(self.tree.node(trampoline, callers, is_hot, namer.settings))
    }
}

/// perf shows 127 frames unless it is told otherwise, and each level of nested imports has five of the importer's.
/// So with the default settings, a deep stack keeps only one of those for each import. The same functions are
/// also among its outer frames, where perf counts them.
fn is_left_out(settings: &Settings, frame: Frame) -> bool {
    const FRAMES_ALWAYS_KEPT: usize = 24;
    if settings.options.lines || !settings.mode_reason.expects_whole_stack_copy() {
        return false;
    }
    if !frame.code().is_some_and(Code::is_import_helper) {
        return false;
    }
    let callers = frame.with_callers().skip(1);
    let mut helpers = callers.filter(|caller| caller.code().is_some_and(Code::is_import_helper));
    helpers.nth(FRAMES_ALWAYS_KEPT - 1).is_some()
}

/// Without line numbers, all calls from one function count as the same call site.
fn position_mask(namer: &Namer) -> u32 {
    if namer.settings.options.lines { u32::MAX } else { 0 }
}
