//! Short forms of the paths of source files. Two files never get the same one.

use hashbrown::HashMap;

/// The short form of each of `files`.
pub fn shorten<'a>(
    files: impl Iterator<Item = &'a str>,
    folder: &str,
) -> HashMap<&'a str, &'a str> {
    let mut short: HashMap<_, _> = files.map(|file| (file, tail(file, folder))).collect();
    let mut uses = HashMap::<_, u32>::new();
    short.values().for_each(|&tail| *uses.entry(tail).or_default() += 1);
    short.iter_mut().filter(|(_, tail)| uses[*tail] > 1).for_each(|(file, tail)| *tail = file);
    short
}

/// The path as `import` sees it, or else relative to `folder`, or else its last two parts.
fn tail<'a>(file: &'a str, folder: &str) -> &'a str {
    if !file.starts_with('/') {
        return file;
    }
    let after = |mark| Some(file.rsplit_once(mark)?.1);
    let in_library = || {
        let rest = after("/lib/python3.").or_else(|| after("/lib64/python3."))?;
        Some(rest.split_once('/')?.1)
    };
    (after("/site-packages/").or_else(|| after("/dist-packages/")).or_else(in_library))
        .or_else(|| file.strip_prefix(folder)?.strip_prefix('/'))
        .or_else(|| file.rmatch_indices('/').nth(1).map(|(index, _)| &file[index + 1..]))
        .unwrap_or(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_short_and_distinct() {
        let expected = [
            ("/app/v/lib/python3.9/site-packages/django/db/utils.py", "django/db/utils.py"),
            ("/usr/lib/python3.11/json/decoder.py", "json/decoder.py"),
            ("/app/shop/cart/models.py", "shop/cart/models.py"),
            ("/apple/tools/run.py", "tools/run.py"),
            ("<frozen os>", "<frozen os>"),
            ("/one/src/main.py", "/one/src/main.py"),
            ("/two/src/main.py", "/two/src/main.py"),
        ];
        assert_eq!(shorten(expected.iter().map(|it| it.0), "/app"), expected.into_iter().collect());
    }
}
