//! Flat mode: the code that matters runs in a copy of the evaluator of its own, under its own name.
//!
//! Without a call graph perf sees only the address of the running instruction, which is in the evaluator
//! and not in a trampoline. So the evaluator itself must lie at another address for each function:
//!
//! ```text
//!     at first, as in mixed mode               with a copy
//!     _PyEval_EvalFrameDefault   <- sampled    py::Cart.total:/srv/app.py   <- sampled
//!     py::Cart.total:/srv/app.py               _PyFunction_Vectorcall
//!     _PyFunction_Vectorcall
//! ```
//!
//! Until it is *settled* whether a function gets a copy, its calls take the hook's slow path, which counts
//! them; see `budget`. From then on the fast path jumps to the copy just as it would to a trampoline. A
//! call that has begun stays where it is. `arch/x86_64/copy` plans the copies.

mod budget;
mod chunks;

use std::path::Path;

use hashbrown::HashMap;

use self::budget::{Budget, Claim, Heat};
use self::chunks::Chunks;
use crate::arch::Plan;
use crate::cpython::Frame;
use crate::files::{Record, Shape};
use crate::loaded_module::LoadedModule;
use crate::memory::{Address, Backing, CodeMemory, Filling};
use crate::problem::{Kind, Problem};
use crate::registry::DebuggerNames;
use crate::settings::Settings;

pub struct Copies {
    pub memory: CodeMemory<Chunks>,
    records: Vec<Record>,
    names: DebuggerNames,
    /// By trampoline, so that code objects with the same name, file and first line share a copy.
    functions: HashMap<Address, Function>,
    budget: Budget,
    /// Set when making a copy has failed, so that it is not tried at every call.
    stuck: bool,
    /// Flips whenever code that was settled without a copy gets another chance.
    pub parity: bool,
}

enum Function {
    Counted(Heat),
    Copied(Address),
}

/// What to do with a call.
pub enum Verdict {
    /// Use the trampoline, and ask again next time.
    Wait,
    /// Use this from now on: a copy, or the trampoline if there will be none.
    Settled(Address),
    /// Call [`Copies::add`].
    Copy(Claim),
}

impl Copies {
    /// Plans copies of the function at `evaluator`.
    pub fn new(evaluator: usize, backings: &'static [Backing]) -> Result<Self, Problem> {
        let refuse = |cause: &dyn std::fmt::Display| {
            let text = format!(
                "flat mode cannot copy this interpreter's evaluator: {cause}; use another build of Python, or a call graph"
            );
            Problem::new(Kind::Interpreter, text)
        };
        let module = LoadedModule::holding(evaluator).ok_or_else(|| refuse(&"it is in no file"))?;
        let plan = Plan::new(&module, evaluator as u64).map_err(|refusal| {
            if refusal.is_for_memory() { Problem::out_of_memory() } else { refuse(&refusal) }
        })?;
        let chunks = Chunks::new(plan)?;
        Ok(Self {
            names: DebuggerNames::with_rules(chunks.rules().clone()),
            memory: CodeMemory::new(chunks, backings),
            records: Vec::new(),
            functions: HashMap::new(),
            budget: Budget::default(),
            stuck: false,
            parity: false,
        })
    }

    /// Call this at each activation.
    pub fn prepare(&mut self, settings: &Settings) -> Result<(), Problem> {
        self.memory.filling.allow(settings.flat_mb)?;
        self.parity ^= std::mem::take(&mut self.stuck);
        Ok(())
    }

    /// Counts a call of `frame`, whose code has `trampoline`. `is_new` says that this code object may
    /// not have been seen before.
    pub fn count(
        &mut self,
        trampoline: Address,
        frame: Frame,
        is_new: bool,
        settings: &Settings,
    ) -> Verdict {
        if self.functions.try_reserve(1).is_err() {
            return Verdict::Wait;
        }
        let heat = match self.functions.entry(trampoline).or_insert(Function::Counted(Heat::NONE)) {
            Function::Copied(copy) => return Verdict::Settled(*copy),
            Function::Counted(_) if self.stuck => return Verdict::Settled(trampoline),
            Function::Counted(heat) => heat,
        };
        let Some(claim) = heat.add_call(frame, is_new) else { return Verdict::Wait };
        match self.budget.allows(claim, settings.flat_mb, self.memory.filling.allowed()) {
            true => Verdict::Copy(claim),
            false => Verdict::Wait,
        }
    }

    /// Gives the function of `trampoline` a copy, and says whether an image names it. After a failure
    /// there are no more copies until the next activation.
    pub fn add(
        &mut self,
        trampoline: Record,
        claim: Claim,
        settings: &Settings,
    ) -> Result<(Record, bool), Problem> {
        let is_spent = self.memory.filling.is_spent() && !self.memory.has_room_for(trampoline.text);
        let added = match is_spent {
            true => Err(budget::spent(settings.flat_mb)),
            false => self
                .name_next(trampoline, &settings.directory)
                .map_err(|problem| problem.so("Further code runs in the shared evaluator.")),
        };
        match added {
            Ok(_) => self.budget.grant(claim),
            Err(_) => self.stuck = true,
        }
        if self.budget.slows_the_program() {
            crate::automatic::advise_on_slowness(settings);
        }
        added
    }

    fn name_next(
        &mut self,
        trampoline: Record,
        directory: &Path,
    ) -> Result<(Record, bool), Problem> {
        self.records.try_reserve(1).map_err(|_| Problem::out_of_memory())?;
        let slot = self.memory.allocate(trampoline.text, directory)?;
        let size = self.memory.filling.slot_size();
        self.names.add(&slot, size, trampoline.text).ok_or_else(Problem::out_of_memory)?;
        let record = Record { address: slot.address, ..trampoline };
        self.records.push(record);
        self.functions.insert(trampoline.address, Function::Copied(slot.address));
        Ok((record, slot.named))
    }

    pub fn records(&self) -> &[Record] {
        &self.records
    }

    pub fn shape(&self) -> Shape<'static> {
        Shape::Copy { size: self.memory.filling.slot_size() }
    }
}
