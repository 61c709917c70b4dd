//! Telling the user's own code from libraries. Only what is in the profile decides, so the answer is the same
//! on every machine.

use hashbrown::HashSet;
use protocol::names::MARKER_FILE;

use crate::frame::{Frame, Kind};
use crate::main_program::STRING_FILE;
use crate::{About, Profile, paths};

/// How the files start of code that is the user's although it has no file. cloudpickle gives the first name to
/// the functions of a main program or a notebook that it sends to workers. The rest are typed at a prompt.
const TYPED_CODE: [&str; 7] = [
    "<dynamic-code>",
    "<stdin",
    "<python-input-",
    "<console>",
    "<ipython-",
    "<timed ",
    "<magic-timeit>",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CodeKind {
    Mine,
    Package,
    StandardLibrary,
    Native,
    Kernel,
    Waiting,
    /// A thread's or a task's name, or a label such as `[missing callers]`.
    Other,
}

impl CodeKind {
    pub const ALL: [Self; 7] = [
        Self::Mine,
        Self::Package,
        Self::StandardLibrary,
        Self::Native,
        Self::Kernel,
        Self::Waiting,
        Self::Other,
    ];

    pub fn words(self) -> &'static str {
        match self {
            Self::Mine => "my code",
            Self::Package => "installed package",
            Self::StandardLibrary => "standard library",
            Self::Native => "native code",
            Self::Kernel => "kernel",
            Self::Waiting => "waiting",
            Self::Other => "other",
        }
    }

    /// These are from Okabe and Ito's palette for colour-blind readers, or are lighter shades of its colours.
    pub fn colour(self) -> [u8; 3] {
        match self {
            Self::Mine => [0xf0, 0xa0, 0x14],
            Self::Package => [0x56, 0xb4, 0xe9],
            Self::StandardLibrary => [0xc8, 0xe4, 0xf5],
            Self::Native => [0x2f, 0xb6, 0x8f],
            Self::Kernel => [0xcc, 0x79, 0xa7],
            Self::Waiting => [0xf5, 0xee, 0x8c],
            Self::Other => [0xc4, 0xc4, 0xc4],
        }
    }

    pub fn css_colour(self) -> String {
        let [red, green, blue] = self.colour();
        format!("#{red:02x}{green:02x}{blue:02x}")
    }
}

/// The name of the top-level package or module that has the frame's code, or else that of its binary.
pub fn package_of<'a>(frame: &'a Frame, about: &'a About) -> &'a str {
    if let Some(package) = about.library_packages.get(&frame.file) {
        return package;
    }
    let path = match frame.kind {
        Kind::Python => about.short_path(&frame.file),
        Kind::Kernel => return "kernel",
        _ => match about.in_installed_package(&frame.file) {
            Some(path) => path,
            None => return frame.file_name(),
        },
    };
    // The frame for a whole package has the package as its name.
    if CodeKind::ALL.iter().any(|kind| kind.words() == path) {
        return &frame.name;
    }
    let path = path.strip_prefix("<frozen ").unwrap_or(path).trim_start_matches(['.', '/']);
    // These folders hold packages and commands, and are not packages themselves.
    let path = ["src/", "bin/"].iter().find_map(|folder| path.strip_prefix(folder)).unwrap_or(path);
    if path.starts_with('<') { path } else { path.split(['/', '.', '>']).next().unwrap_or(path) }
}

impl Profile {
    /// The kind of each frame, by its id.
    pub fn code_kinds(&self) -> Vec<CodeKind> {
        let files = self.frames.iter().filter(|frame| frame.is_python()).map(|frame| &*frame.file);
        let environments: HashSet<_> = files.filter_map(paths::environment_of).collect();
        // A command such as `venv/bin/pytest` belongs to its package.
        let is_launcher = |file: &str| {
            file.rsplit_once("/bin/").is_some_and(|(prefix, _)| environments.contains(prefix))
        };
        let has_typed_program = self.has_typed_program();
        let is_typed = |file: &str| {
            TYPED_CODE.iter().any(|start| file.starts_with(start))
                || (has_typed_program && file == STRING_FILE)
        };
        let is_mine_by_default = self.about.my_package.is_none() || !self.has_only_short_paths();
        let is_in_my_package = |frame: &Frame| {
            self.about.my_package.as_deref() == Some(package_of(frame, &self.about))
        };
        let of_python = |frame: &Frame| {
            let file = &*frame.file;
            // The frame for a whole package has its kind in place of a file, as in `django (installed package)`.
            match CodeKind::ALL.into_iter().find(|kind| kind.words() == file) {
                Some(kind_of_group) => kind_of_group,
                _ if file == MARKER_FILE => CodeKind::Other,
                _ if is_in_my_package(frame) => CodeKind::Mine,
                _ if self.about.in_installed_package(file).is_some() || is_launcher(file) => {
                    CodeKind::Package
                }
                _ if paths::in_standard_library(file).is_some() || file.starts_with("<frozen ") => {
                    CodeKind::StandardLibrary
                }
                // Code that has no file was generated by a library, unless the user typed it.
                _ if file.starts_with('<') && !is_typed(file) => CodeKind::Package,
                _ if is_mine_by_default => CodeKind::Mine,
                _ => CodeKind::Package,
            }
        };
        // mypyc and Cython can leave a package with hardly any Python frames.
        let is_compiled_part_of_mine = |frame: &Frame| {
            let is_in_package = self.about.library_packages.contains_key(&frame.file)
                || self.about.in_installed_package(&frame.file).is_some();
            is_in_package && is_in_my_package(frame)
        };
        let kinds = self.frames.iter().map(|frame| match frame.kind {
            Kind::Python => of_python(frame),
            Kind::Native if is_compiled_part_of_mine(frame) => CodeKind::Mine,
            Kind::Native => CodeKind::Native,
            Kind::Kernel => CodeKind::Kernel,
            Kind::Waiting => CodeKind::Waiting,
            Kind::Thread | Kind::Task | Kind::Test | Kind::Category => CodeKind::Other,
        });
        kinds.collect()
    }

    /// Whether the user's code can be told from libraries, by its paths or because the user has named its package.
    pub fn knows_my_code(&self) -> bool {
        self.about.my_package.is_some() || !self.has_only_short_paths()
    }

    /// Whether it comes from folded stacks or another tool, and its paths do not say which code is a library's.
    fn has_only_short_paths(&self) -> bool {
        let mut python = self.frames.iter().filter(|frame| frame.is_python());
        self.about.is_imported() && !python.any(|frame| frame.file.starts_with('/'))
    }
}

#[cfg(test)]
mod tests {
    use super::CodeKind::*;
    use super::*;

    #[test]
    fn a_path_says_whose_code_it_is() {
        let expected = [
            ("/app/shop/views.py", Mine, "shop"),
            ("/app/bin/tool.py", Mine, "tool"),
            ("/app/src/pay/card.py", Mine, "pay"),
            ("/app/lib/python_helpers/a.py", Mine, "lib"),
            ("/src/editable/cart.py", Mine, "editable"),
            ("./main.py", Mine, "main"),
            ("/app/.venv/lib/python3.9/site-packages/django/db/utils.py", Package, "django"),
            ("/usr/lib/python3/dist-packages/six.py", Package, "six"),
            ("/app/.venv/bin/pytest", Package, ""),
            ("<string>", Package, "<string>"),
            ("<dynamic-code>", Mine, "<dynamic-code>"),
            ("<python-input-3>", Mine, ""),
            ("/usr/lib64/python3.13t/json/decoder.py", StandardLibrary, "json"),
            ("<frozen importlib.util>", StandardLibrary, "importlib"),
        ];
        let mut profile = Profile::default();
        profile.about.folder = "/app".into();
        for (file, ..) in expected {
            profile.frames.intern(Frame::new(Kind::Python, "f", file));
        }
        for ((frame, kind), (file, expected, package)) in
            profile.frames.iter().zip(profile.code_kinds()).zip(expected)
        {
            assert_eq!(kind, expected, "{file}");
            assert!(package.is_empty() || package_of(frame, &profile.about) == package, "{file}");
        }
    }

    #[test]
    fn the_compiled_code_of_the_package_that_the_user_names_is_theirs() {
        let mut profile = Profile::default();
        profile.about.my_package = Some("shop".into());
        let by_mypyc = "/env/lib/python3.9/site-packages/1f__mypyc.so";
        profile.about.library_packages.insert(by_mypyc.into(), "shop".into());
        for file in [
            by_mypyc,
            "/env/lib/python3.9/site-packages/shop/_fast.so",
            "/env/lib/python3.9/site-packages/numpy/_core.so",
            "/usr/bin/shop",
        ] {
            profile.frames.intern(Frame::new(Kind::Native, "f", file));
        }
        assert_eq!(profile.code_kinds(), [Mine, Mine, Native, Native]);
    }
}
