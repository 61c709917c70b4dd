//! The trampolines of one flavor, found by name. Code objects with the same name, file and first line
//! share one, so code that is compiled again and again costs nothing more.

use std::hash::BuildHasher;
use std::path::{Path, PathBuf};

use hashbrown::{DefaultHashBuilder, HashTable};

use super::debugger::DebuggerNames;
use super::tree::Tree;
use crate::arch;
use crate::files::{Output, Record, Shape};
use crate::flat::Copies;
use crate::memory::{Address, Backing, CodeMemory, Filling, Repeated};
use crate::problem::{Kind, Problem};
use crate::settings::{Backend, Flavor, Mode};
use protocol::names::Name;

pub struct Trampolines {
    pub flavor: Flavor,
    /// Set once its files are gone, and another set has taken its place.
    pub retired: bool,
    pub memory: CodeMemory<Repeated>,
    /// In deep mode.
    pub tree: Option<Tree>,
    /// In flat mode.
    pub copies: Option<Copies>,
    /// In order of registration.
    records: Vec<Record>,
    /// Indexes into `records`.
    by_name: HashTable<u32>,
    hasher: DefaultHashBuilder,
    /// Holds the records' text.
    names: DebuggerNames,
}

impl Trampolines {
    pub fn new(flavor: Flavor) -> Self {
        let is_deep = flavor.mode == Mode::Deep;
        let trampoline = if is_deep { arch::deep_trampoline() } else { arch::plain_trampoline() };
        Self {
            flavor,
            retired: false,
            memory: CodeMemory::new(Repeated::new(trampoline), backings(flavor)),
            tree: None,
            copies: None,
            records: Vec::new(),
            by_name: HashTable::new(),
            hasher: DefaultHashBuilder::default(),
            names: DebuggerNames::default(),
        }
    }

    pub fn serves(&self, flavor: Flavor) -> bool {
        self.flavor == flavor && !self.retired
    }

    /// The images and the files of the tree, inherited ones included.
    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        let copies = self.copies.iter().flat_map(|copies| &copies.memory.images);
        self.memory.images.iter().chain(self.tree.iter().flat_map(Tree::files)).chain(copies)
    }

    /// Whether some of the code lies in anonymous memory, and so needs a map or a dump.
    pub fn has_anonymous(&self) -> bool {
        self.memory.has_anonymous || self.copies.as_ref().is_some_and(|it| it.memory.has_anonymous)
    }

    /// Gives up the rest of each open file, as a forked child must.
    pub fn start_afresh(&mut self) {
        self.memory.start_afresh();
        self.tree.iter_mut().for_each(Tree::start_afresh);
        self.copies.iter_mut().for_each(|copies| copies.memory.start_afresh());
    }

    pub fn shape(&self) -> Shape<'_> {
        Shape::Trampoline(&self.memory.filling.trampoline)
    }

    /// Writes every name so far.
    pub fn write_to(&self, output: &mut Output) -> Result<(), Problem> {
        output.append(&self.records, self.shape())?;
        self.copies.iter().try_for_each(|copies| output.append(copies.records(), copies.shape()))
    }

    /// Says so if one of the files has been deleted. perf then has no names for these trampolines: it
    /// does not look in the map for code that runs from a file.
    pub fn missing_file(&self) -> Option<Problem> {
        let is_gone = |path: &&PathBuf| matches!(path.try_exists(), Ok(false));
        let path = self.files().find(is_gone)?;
        let text =
            format!("{path:?} was deleted; call perftramp.activate() to write the names again");
        Some(Problem::new(Kind::System, text))
    }

    pub fn records(&self) -> &[Record] {
        &self.records
    }

    pub fn find(&self, name: &Name) -> Option<Address> {
        let key = (name.text(), name.line);
        let record = |&index: &u32| self.records.get(index as usize);
        let found = self.by_name.find(self.hasher.hash_one(key), |index| {
            record(index).is_some_and(|it| (it.text, it.line) == key)
        });
        record(found?).map(|record| record.address)
    }

    /// Gives `name` a new trampoline, and says whether an image names it.
    pub fn add(&mut self, name: &Name, directory: &Path) -> Result<(Record, bool), Problem> {
        let Self { records, by_name, hasher, .. } = self;
        let index = u32::try_from(records.len()).map_err(|_| Problem::out_of_memory())?;
        records.try_reserve(1).map_err(|_| Problem::out_of_memory())?;
        let hash = |&index: &u32| {
            records.get(index as usize).map_or(0, |it| hasher.hash_one((it.text, it.line)))
        };
        by_name.try_reserve(1, hash).map_err(|_| Problem::out_of_memory())?;

        let slot = self.memory.allocate(name.text(), directory)?;
        let text = self
            .names
            .add(&slot, self.memory.filling.slot_size(), name.text())
            .ok_or_else(Problem::out_of_memory)?;
        // Names are a few kilobytes at most.
        let record = Record {
            address: slot.address,
            text,
            file_start: name.file_start() as u32,
            line: name.line,
        };
        by_name.insert_unique(hasher.hash_one((text, name.line)), index, hash);
        records.push(record);
        Ok((record, slot.named))
    }
}

/// The kinds of memory to try, in order.
pub fn backings(flavor: Flavor) -> &'static [Backing] {
    match (flavor.image, flavor.backend) {
        _ if flavor.mode == Mode::Deep => &[Backing::Image],
        (false, _) => &[Backing::Anonymous],
        (true, Backend::Map) => &[Backing::Image, Backing::Anonymous],
        // A dump needs no image, but a process that may not make memory executable can map one.
        (true, Backend::JitDump) => &[Backing::Anonymous, Backing::Image],
    }
}
