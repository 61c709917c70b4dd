//! The name under which a program appears in outputs: the program, with its script or module if it is Python.
//!
//! Outputs are made to be shared, and arguments can hold passwords. So a word is left out unless its place in the
//! command shows that it names code.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cpython_layout::is_interpreter_name;

use crate::text::command_line;

/// Programs that run a command which is among their arguments.
const WRAPPERS: &[&str] = &[
    "conda",
    "env",
    "hatch",
    "nice",
    "nohup",
    "pdm",
    "perf",
    "perftramp",
    "pipenv",
    "pixi",
    "poetry",
    "setsid",
    "stdbuf",
    "sudo",
    "taskset",
    "time",
    "timeout",
    "uv",
];
/// The words with which some of those are told to run a command.
const SUBCOMMANDS: &[&[u8]] = &[b"record", b"run", b"stat"];
/// The interpreter's options that have a value, besides `-c` and `-m`.
const SHORT_OPTIONS_WITH_VALUE: &[u8] = b"QWX";
const LONG_OPTION_WITH_VALUE: &[u8] = b"--check-hash-based-pycs";

/// What an interpreter has been asked to run.
enum Code<'a> {
    Script(&'a OsStr),
    Module(&'a OsStr),
    /// The text after `-c`.
    Inline,
    StandardInput,
}

/// The title of a command, whose first word is the program.
pub fn of_command(words: &[impl AsRef<OsStr>]) -> String {
    of_python_command(words).unwrap_or_else(|| command_line(words.first()))
}

/// The same, if the program is an interpreter or a wrapper that runs one.
pub fn of_python_command(words: &[impl AsRef<OsStr>]) -> Option<String> {
    let words: Vec<&OsStr> = words.iter().map(AsRef::as_ref).collect();
    let (&program, arguments) = words.split_first()?;

    if is_interpreter(program) {
        Some(title(program, &code_in(arguments)))
    } else if WRAPPERS.contains(&file_name(program)) {
        of_wrapped_python(arguments)
    } else {
        None
    }
}

/// The title of the Python command among a wrapper's arguments. We do not know the wrapper's options, so a word
/// that looks like an interpreter counts only if no other program precedes it, and what follows looks like Python code.
fn of_wrapped_python(arguments: &[&OsStr]) -> Option<String> {
    let position = arguments.iter().position(|word| is_interpreter(word))?;
    let interpreter = arguments[position];

    match (role_after(&arguments[..position]), code_in(&arguments[position + 1..])) {
        (Role::Argument, _) => None,
        (_, Code::Script(script)) if !script.as_bytes().ends_with(b".py") => None,
        // Any text can follow another program's `-m`.
        (Role::Unclear, Code::Module(_)) => Some(command_line([interpreter])),
        (_, code) => Some(title(interpreter, &code)),
    }
}

/// What a word among a wrapper's arguments is.
enum Role {
    Program,
    /// A program that is not a wrapper comes before it.
    Argument,
    /// It depends on which options have a value, as `python` does in `sudo -E tool --language python`.
    Unclear,
}

/// The role of the word that follows these `arguments` of a wrapper.
fn role_after(arguments: &[&OsStr]) -> Role {
    let mut may_be_value = false;
    let mut may_have_program = false;
    for word in arguments {
        let text = word.as_bytes();
        let is_option = text.starts_with(b"-");
        let is_setting = text.contains(&b'=');
        let is_number = text.first().is_some_and(u8::is_ascii_digit);
        let is_wrapper = WRAPPERS.contains(&file_name(word)) || SUBCOMMANDS.contains(&text);

        if !(is_option || is_setting || is_number || is_wrapper) {
            if !may_be_value {
                return Role::Argument;
            }
            may_have_program = true;
        }
        may_be_value = is_option && !is_setting && text != b"--";
    }
    if may_have_program && may_be_value { Role::Unclear } else { Role::Program }
}

/// The title of a running process. It may have written any text over its `words`, so they are believed only if
/// they still start with an interpreter.
pub fn of_process(words: &[impl AsRef<OsStr>], executable: &Path) -> String {
    if words.first().is_some_and(|program| is_interpreter(program.as_ref())) {
        return of_command(words);
    }
    command_line(executable.file_name())
}

/// Removes the arguments from a title that perftramp 0.2.0 or earlier wrote. That was the command as a shell would read it,
/// or a process's words followed by ` (process PID)`.
pub fn without_arguments(old_title: &str) -> String {
    if let Some((command, rest)) = old_title.rsplit_once(" (process ")
        && let Some(pid) = rest.strip_suffix(')')
        && pid.parse::<u32>().is_ok()
    {
        let words: Vec<&str> = command.split(' ').collect();
        return format!("{} (process {pid})", of_command(&words));
    }
    of_command(&shell_words(old_title))
}

/// Cuts arguments from the names that the system has for threads.
///
/// A program that rewrites its command line gives its main thread the first 15 bytes of that text as a name, and new
/// threads inherit that. A recording does not say whether this has happened, so such names keep only their first word.
#[derive(Default)]
pub struct ThreadNames {
    /// The first word of each main thread's name, by process id.
    programs: HashMap<u32, Vec<u8>>,
}

impl ThreadNames {
    /// The start of `name`. Pass the name of a process's main thread before those of its other threads.
    pub fn without_arguments<'a>(&mut self, pid: u32, tid: u32, name: &'a [u8]) -> &'a [u8] {
        let mut words = name.split(|&byte| byte == b' ');
        let first_word = words.next().unwrap_or_default();
        if tid == pid {
            self.programs.insert(pid, first_word.into());
        }
        let is_program = self.programs.get(&pid).is_some_and(|program| program == first_word);
        if is_program || may_hold_password(first_word) {
            return before_address_or_setting(first_word);
        }

        // Any thread can rewrite the command line, and then gets the name itself.
        let mut length = first_word.len();
        for word in words.take_while(|word| !looks_like_argument(word)) {
            length += 1 + word.len();
        }
        &name[..length]
    }
}

fn looks_like_argument(word: &[u8]) -> bool {
    word.starts_with(b"-") || has_address_or_setting(word)
}

/// The start of a `word` that is an address or a setting, or else all of it.
fn before_address_or_setting(word: &[u8]) -> &[u8] {
    match word.iter().position(|byte| b":=@".contains(byte)) {
        Some(end @ 1..) if has_address_or_setting(word) => &word[..end],
        _ => word,
    }
}

fn has_address_or_setting(word: &[u8]) -> bool {
    word.contains(&b'@') || may_hold_password(word)
}

/// Whether it looks like `key=value`, `user:password@host` or a URL.
fn may_hold_password(word: &[u8]) -> bool {
    let has_user = word.contains(&b':') && word.contains(&b'@');
    word.contains(&b'=') || has_user || word.windows(2).any(|pair| pair == b":/")
}

fn title(interpreter: &OsStr, code: &Code) -> String {
    match *code {
        Code::Script(script) => command_line([interpreter, script]),
        Code::Module(module) => command_line([interpreter, OsStr::new("-m"), module]),
        Code::Inline => command_line([interpreter, OsStr::new("-c")]),
        Code::StandardInput => command_line([interpreter]),
    }
}

/// Reads an interpreter's arguments as it does itself.
fn code_in<'a>(arguments: &[&'a OsStr]) -> Code<'a> {
    let mut words = arguments.iter().copied();
    while let Some(word) = words.next() {
        let letters = match word.as_bytes() {
            b"-" => break,
            b"--" => return words.next().map_or(Code::StandardInput, Code::Script),
            LONG_OPTION_WITH_VALUE => {
                words.next();
                continue;
            }
            [b'-', b'-', ..] => continue,
            [b'-', letters @ ..] => letters,
            _ => return Code::Script(word),
        };

        // Short options can be joined. The first that has a value takes the rest of the word, or else the next word.
        let has_value =
            |letter| b"cm".contains(letter) || SHORT_OPTIONS_WITH_VALUE.contains(letter);
        let Some(position) = letters.iter().position(has_value) else { continue };
        let value = match &letters[position + 1..] {
            [] => words.next().unwrap_or_default(),
            rest => OsStr::from_bytes(rest),
        };
        match letters[position] {
            b'c' => return Code::Inline,
            b'm' => return Code::Module(value),
            _ => {}
        }
    }
    Code::StandardInput
}

/// Whether `word` is an interpreter's path, and not a setting, an address or a sentence that ends like one.
fn is_interpreter(word: &OsStr) -> bool {
    let name = file_name(word);
    let path = word.as_bytes();
    let is_one_word =
        name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
    let has_other_text =
        path.contains(&b'=') || path.contains(&b':') || path.windows(2).any(|pair| pair == b" -");
    (is_interpreter_name(name) || name.starts_with("pypy")) && is_one_word && !has_other_text
}

fn file_name(path: &OsStr) -> &str {
    Path::new(path).file_name().and_then(OsStr::to_str).unwrap_or_default()
}

/// Splits what [`command_line`] has joined. Escapes such as `\n` keep only their letter.
fn shell_words(line: &str) -> Vec<String> {
    #[derive(PartialEq)]
    enum Quotes {
        Outside,
        Plain,
        WithEscapes,
    }

    let mut words = Vec::new();
    let mut word = String::new();
    let mut quotes = Quotes::Outside;
    let mut characters = line.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            ' ' if quotes == Quotes::Outside => words.push(std::mem::take(&mut word)),
            '$' if quotes == Quotes::Outside && characters.next_if_eq(&'\'').is_some() => {
                quotes = Quotes::WithEscapes;
            }
            '\'' if quotes == Quotes::Outside => quotes = Quotes::Plain,
            '\'' => quotes = Quotes::Outside,
            '\\' if quotes != Quotes::Plain => word.extend(characters.next()),
            _ => word.push(character),
        }
    }
    if !line.is_empty() {
        words.push(word);
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_program_and_its_script_or_module_are_kept() {
        for (command, expected) in [
            ("python app.py --password=X X", "python app.py"),
            ("/venv/bin/python3.14t -u -X X -WX -- app X", "/venv/bin/python3.14t app"),
            ("python --check-hash-based-pycs X 'my app.py' X", "python 'my app.py'"),
            ("python -Bm http.server X", "python -m http.server"),
            ("pypy3 -mpytest X", "pypy3 -m pytest"),
            ("python -Xm X.py X", "python X.py"),
            ("python -c X X", "python -c"),
            ("python '-ucprint(\"X\")' X", "python -c"),
            ("python - X", "python"),
            ("env A=X HOME=/X/python python app.py X", "python app.py"),
            ("uv run --with X python -m app X", "python -m app"),
            ("sudo tool --language python X", "sudo"),
            ("sudo tool --language python -mX", "sudo"),
            ("sudo -E tool --language python -mX", "python"),
            ("time -p tool -l python -m X", "python"),
            ("perf record -o out -g python app.py X", "python app.py"),
            ("perf record -g -o out python -m app X", "python -m app"),
            ("sudo -E python -m app X", "python -m app"),
            ("sudo -u me -E -- python -m app X", "python -m app"),
            ("timeout 5 nice -n 1 -- tool --language python X.py", "timeout"),
            ("timeout 5 sudo -u me python app.py X", "python app.py"),
            ("sh -c 'python app.py X'", "sh"),
            ("pytest -k python X.py", "pytest"),
            ("./app.py X", "./app.py"),
        ] {
            assert_eq!(of_command(&shell_words(command)), expected, "{command}");
        }
    }

    #[test]
    fn a_rewritten_command_line_is_not_believed() {
        for text in
            ["python3 app.py X", "worker --token X /bin/python", "db://u:X@host/python", "X", ""]
        {
            assert_eq!(of_process(&[text, "X"], Path::new("/usr/bin/python3.9")), "python3.9");
        }
    }

    #[test]
    fn an_old_title_loses_its_arguments() {
        for (old, expected) in [
            (r"python '-Wit'\''s X' $'-Xa\'\n X' 'my app.py' X", "python 'my app.py'"),
            ("python app.py it's X (process 12)", "python app.py (process 12)"),
            ("python app.py ' (process X)'", "python app.py"),
            ("perf.data", "perf.data"),
            ("", ""),
        ] {
            assert_eq!(without_arguments(old), expected, "{old}");
        }
    }

    #[test]
    fn a_thread_name_ends_before_any_argument() {
        let mut names = ThreadNames::default();
        for (tid, name, expected) in [
            (1, "app X", "app"),
            (2, "app X", "app"),
            (2, "Thread-1 (run)", "Thread-1 (run)"),
            (2, "pool a:1", "pool a:1"),
            (2, "job -p X", "job"),
            (2, "a b key=X", "a b"),
            (2, "job db://u:X", "job"),
            (1, "db://:X@host", "db"),
            (2, "other://:X@host", "other"),
            (2, "me:X@host", "me"),
            (2, "worker@1", "worker@1"),
            (1, "key=X", "key"),
        ] {
            assert_eq!(names.without_arguments(1, tid, name.as_bytes()), expected.as_bytes());
        }
    }
}
