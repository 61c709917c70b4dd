//! Shortening the paths of source files for display. Two files never get the same short path.

use hashbrown::HashMap;

/// Maps each of `files` to its short path. Files whose short paths would collide keep their full paths.
pub fn shorten<'a>(
    files: impl Iterator<Item = &'a str>,
    folder: &str,
) -> HashMap<&'a str, &'a str> {
    let mut short: HashMap<_, _> = files.map(|file| (file, short_path(file, folder))).collect();
    let mut uses = HashMap::<_, u32>::new();
    short.values().for_each(|&path| *uses.entry(path).or_default() += 1);
    short.iter_mut().filter(|(_, path)| uses[*path] > 1).for_each(|(file, path)| *path = file);
    short
}

/// The path relative to `site-packages` or the standard library, or else to `folder`, or else its last two
/// components.
pub fn short_path<'a>(file: &'a str, folder: &str) -> &'a str {
    if !file.starts_with('/') {
        return file;
    }
    let after = |mark| Some(file.rsplit_once(mark)?.1);
    let in_standard_library = || {
        let rest = after("/lib/python3.").or_else(|| after("/lib64/python3."))?;
        Some(rest.split_once('/')?.1)
    };
    (after("/site-packages/").or_else(|| after("/dist-packages/")).or_else(in_standard_library))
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
